#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/wire/wire_message.h"
#include "server/log/log_writer.h"
#include "server/storage/model.h"

namespace paramd::server {

// A job's log on one shard, for one epoch. A part goes into it as it came over the wire, while it
// is being staged, and its record only names it. Its parts may be on any threads, but its records
// come from one task. Call Close and await AwaitClosed before destroying it.
class StepLog {
 public:
  // One write's part on its way into the log. Not thread-safe.
  class Part {
   public:
    Part(std::shared_ptr<StepLog> log, const v1::WriteHeader& header, int64_t declared_bytes);
    ~Part();
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;

    // For pieces that have been checked. Fails as LogWriter::AwaitRoom.
    Task<absl::Status> Add(const google::protobuf::RepeatedPtrField<v1::Tensor>& dense,
                           const google::protobuf::RepeatedPtrField<v1::Rows>& sparse,
                           const MessageReader& message, const Call& call);
    // Staging it took so long, and so would staging it again.
    void CountWork(absl::Duration time) { work_ += time; }

   private:
    friend class StepLog;
    // The frames that have been held back.
    std::vector<LogWriter::Frame> HeldFrames() const;

    const std::shared_ptr<StepLog> log_;
    const int64_t number_;
    int64_t chunks_ = 0;
    absl::Duration work_;
    // A small part waits for its record, so that writes that are refused again and again, as while
    // a shard is away, take no room. Its header comes first.
    std::vector<std::string> held_;
    size_t held_bytes_ = 0;
    const bool is_large_;
    bool is_streaming_ = false;
  };

  // `replay_time` is how long it took to replay the log that comes before this one.
  StepLog(const LogPlace& place, int64_t position, absl::Duration replay_time, const Model& model,
          const ShardResources& resources, LogBuffers& buffers, LogWriter::Report report);

  void Close() { writer_.Close(); }
  Task<absl::Status> AwaitClosed(const Call& call) { return writer_.AwaitClosed(call); }

  Task<absl::Status> AwaitSynced(int64_t position, const Call& call) {
    return writer_.AwaitSynced(position, call);
  }
  // Of all since the last checkpoint began.
  absl::Duration replay_time() const { return absl::Seconds(work_seconds_.load()); }

  // The rest is for whoever applies the job's records.
  // Returns whether the log so far IsWorthTrimming.
  bool BeginSegment(int64_t position, const Model& model);
  // Before the record is applied, so that the disk works meanwhile. `part` may be null.
  void Begin(const peer::Record& record, const Part* part, const Model& model);
  // After it, with the totals that its exchanges gave and the time that this shard worked on it.
  void End(int64_t position, const std::vector<peer::Sums>& totals, absl::Duration work,
           const Model& model);

 private:
  void Measure(const Model& model);
  // Whether all of the job's log takes far more room than a checkpoint.
  bool IsWorthTrimming() const;
  // Asks for a checkpoint if the log takes too long to replay after so much work, or too much room.
  void CheckLength(absl::Duration work);
  // Says whether the job needs a checkpoint, and whether its disk is short of room.
  void AddCheckpointAdvice(peer::Notice::Durable& durable) const;

  const ShardResources& resources_;
  std::atomic<int64_t> last_part_ = 0;
  // Whether the record's `end` has to wait for its exchanges.
  bool awaits_totals_ = false;
  // Staging and applying what has been logged since the last checkpoint began.
  absl::Duration work_;
  std::atomic<double> work_seconds_ = absl::ToDoubleSeconds(work_);
  absl::Time measured_at_;
  std::atomic<int64_t> model_bytes_;
  std::atomic<bool> is_long_ = false;
  LogWriter writer_;
};

}  // namespace paramd::server
