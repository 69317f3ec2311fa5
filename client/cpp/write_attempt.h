#pragma once

#include <deque>
#include <optional>

#include "absl/status/status.h"
#include "client/cpp/chunk_cutter.h"
#include "client/cpp/session.h"
#include "client/cpp/weight_sink.h"

namespace paramd::client {

// One try at a write: a stream to each shard that takes part.
class WriteAttempt {
 public:
  // `deadline` moves on while the write waits for other workers, which has a timeout of its own.
  WriteAttempt(const Session& session, const v1::WriteHeader& header, const Payload& payload,
               WeightSink& sink, absl::Time& deadline)
      : session_(session),
        cluster_(*session.cluster),
        header_(header),
        payload_(payload),
        sink_(sink),
        deadline_(deadline),
        calls_(cluster_.interrupt()) {}

  absl::Status Run();

  bool sent_commit() const { return !streams_.empty() && streams_.front().sent_all; }
  bool waited_for_memory() const { return waited_for_memory_; }
  const std::optional<v1::WriteResult>& result() const { return result_; }

 private:
  struct Stream {
    Stream(const Payload& payload, int shard) : shard(shard), cutter(payload, shard) {}

    int shard;
    ChunkCutter cutter;
    v1::WriteRequest request;
    v1::WriteResponse response;
    MessageReader reader;
    // It may send data.
    bool reserved = false;
    bool sending = false;
    bool sent_all = false;
    bool staged = false;
    bool ended = false;
  };

  void Start();
  // Sends the stream's next message, if it has one and is free.
  void Pump(int call);
  absl::Status Take(int call);
  // The shard that the write is waiting for.
  const Link& Laggard() const;

  const Session& session_;
  const Cluster& cluster_;
  const v1::WriteHeader& header_;
  const Payload& payload_;
  WeightSink& sink_;
  absl::Time& deadline_;

  // By call. Shard 0's is first.
  std::deque<Stream> streams_;
  v1::Commit commit_;
  bool is_waiting_ = false;
  bool waited_for_memory_ = false;
  std::optional<v1::WriteResult> result_;
  // Last, because it writes to the streams until it is destroyed.
  CallSet calls_;
};

}  // namespace paramd::client
