#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/session/cluster.h"
#include "client/cpp/session/error_feedback.h"
#include "client/cpp/session/held_weights.h"
#include "client/cpp/session/lease.h"
#include "client/cpp/session/read_log.h"
#include "client/cpp/session/turn_queue.h"
#include "common/form/job_layout.h"
#include "common/wire/element_codec.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// What one worker knows of its job: who it is, how far it has seen, and the layout. Thread-safe.
class Session {
 public:
  // What each write leaves for the next. Only the holder of the turn touches the rest.
  struct WriteState {
    TurnQueue turns;
    int64_t sequence = 0;
    // The latest write may or may not have committed.
    bool in_doubt = false;
    std::optional<v1::WriteResult> result;
    // The latest write is a push whose result the user has not had yet.
    bool is_push = false;
    bool carries_gradient = false;
    bool has_pushed = false;
    bool edit_was_stale = false;
    v1::Progress seen;
    // Of the last push's or load's result, even if the user did not get it.
    int64_t reached_step = 0;
    // So many of the next writes reserve their memory shard by shard.
    int writes_reserving_in_order = 1;
    LogThrottle faults;
    ErrorFeedback feedback;
  };

  // Reports of metrics are numbered apart from writes. Only the holder of the turn counts.
  struct ReportState {
    TurnQueue turns;
    int64_t sequence = 0;
  };

  Session(std::shared_ptr<const Cluster> cluster, std::string name, const JobOptions& options,
          std::optional<CompressionOptions> compression, const v1::OpenJobResponse& opened);
  ~Session() { Close(); }

  // A request that names the job and carries the cursor. Fails once the session is closed.
  template <class Request>
  absl::StatusOr<Request> NewRequest() const {
    PARAMD_RETURN_IF_ERROR(CheckOpen());
    Request request;
    request.set_job(name);
    *request.mutable_cursor() = cursor();
    return request;
  }
  v1::WriteId IdOf(int64_t sequence) const;
  v1::Cursor cursor() const;
  // Later reads will reflect at least this point.
  void AdvanceCursor(const v1::Cursor& cursor);

  // The layout, fetched anew if it lacks one of `names`: another worker may have added it.
  absl::StatusOr<std::shared_ptr<const JobLayout>> LayoutWith(
      const std::vector<const std::string*>& names);
  void LearnLayout(const v1::JobLayout& layout);
  // Shard 0's description. It also brings the layout up to date.
  absl::StatusOr<v1::DescribeJobResponse> Refresh(absl::Time latest = absl::InfiniteFuture(),
                                                  bool with_schema = false);
  // Those that have values now.
  absl::StatusOr<std::vector<std::string>> TensorNames();

  // Cluster::Retry, which before each further try has the worker admitted again if the job has been
  // recovered.
  absl::Status Retry(const absl::Time& deadline,
                     const std::function<absl::Status()>& attempt) const;
  // Cluster::Retry for reads, which ends once the session is closed.
  absl::Status RetryRead(absl::Time deadline, const std::function<absl::Status()>& attempt) const;
  // For a request that names the worker. The answer may take `extra` longer than the timeout.
  absl::Status AskLeader(const char* method, const Message& request, Message& response,
                         absl::Duration extra = absl::ZeroDuration()) const;

  void Close();
  // Passes even if the opening has been fenced.
  absl::Status CheckNotClosed() const;

  const std::shared_ptr<const Cluster> cluster;
  const std::string name;
  const uint64_t worker_id;
  const std::optional<int> rank;
  const bool created;
  const int64_t opening_step;
  const std::vector<std::string> warnings;
  const std::optional<std::string> bookmark;
  const bool is_sync;
  // Whether a push may have to wait for other workers, and for how long.
  const bool waits_for_ranks;
  const absl::Duration step_timeout;
  const ElementType push_type;
  const ElementType pull_type;
  const std::optional<CompressionOptions> compression;
  HeldWeights held;
  // That a shard lacks it for compressed pulls.
  std::atomic<bool> has_told_of_memory = false;
  WriteState writes;
  ReportState reports;
  // The steps of the last weights that it read.
  std::atomic<int64_t> tensors_step;
  std::atomic<int64_t> rows_step;
  ReadLog reads;

 private:
  absl::Status CheckOpen() const;
  std::shared_ptr<const JobLayout> layout() const;

  std::atomic<bool> closed_ = false;
  Lease lease_;
  mutable absl::Mutex mu_;
  v1::Cursor cursor_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const JobLayout> layout_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::client
