#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "client/cpp/data/chunk_cutter.h"
#include "client/cpp/data/row_sink.h"
#include "client/cpp/data/weight_sink.h"
#include "client/cpp/session/session.h"

namespace paramd::client {

// What a write sends, and where its answers go.
struct Transfer {
  Payload payload;
  WeightSink weights;
  RowSink rows;
};

// One try at a write: a stream to each replica of each shard that takes part. Not thread-safe.
class WriteAttempt {
 public:
  // `deadline` moves on while the write waits for other workers, which has a timeout of its own.
  WriteAttempt(const Session& session, const v1::WriteHeader& header, Transfer& transfer,
               absl::Time& deadline)
      : session_(session),
        cluster_(*session.cluster),
        header_(header),
        transfer_(transfer),
        deadline_(deadline) {}

  absl::Status Run();

  bool may_have_committed() const { return sent_commit() && !part_was_refused_; }
  bool waited_for_memory() const { return waited_for_memory_; }
  bool is_far() const { return is_far_; }
  const std::optional<v1::WriteResult>& result() const { return result_; }

 private:
  struct Stream {
    Stream(const Payload& payload, const Link& link, bool is_primary)
        : link(link), shard(link.shard), is_primary(is_primary), cutter(payload, shard) {}

    bool leads() const { return shard == 0 && is_primary; }

    const Link& link;
    int shard;
    // Only a primary answers with weights.
    bool is_primary;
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

  bool sent_commit() const { return !streams_.empty() && streams_.front().sent_all; }
  bool has_data(const Stream& stream) const {
    return !stream.cutter.done() || (stream.is_primary && transfer_.rows.HasUnasked(stream.shard));
  }
  std::vector<int> ShardsTakingPart() const;
  absl::Status Start();
  // Sends the stream's next message, if it has one and is free.
  void SendNext(int call);
  absl::Status Take(int call);
  // The shard that the write is waiting for.
  const Link& AwaitedShard() const;

  const Session& session_;
  const Cluster& cluster_;
  const v1::WriteHeader& header_;
  Transfer& transfer_;
  absl::Time& deadline_;

  // By call. The leader's is first.
  std::deque<Stream> streams_;
  // So that a shard holds no data while the write waits for memory.
  bool sends_header_alone_ = false;
  v1::Commit commit_;
  bool part_was_refused_ = false;
  bool is_far_ = false;
  bool is_waiting_ = false;
  bool waited_for_memory_ = false;
  std::optional<v1::WriteResult> result_;
  // Last, because it writes to the streams until it is destroyed.
  std::unique_ptr<Calls> calls_;
};

}  // namespace paramd::client
