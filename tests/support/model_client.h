#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/form/job_layout.h"
#include "tests/support/memory_call.h"

namespace paramd::server {

// Weights or gradients, by name.
struct Values {
  bool operator==(const Values&) const = default;

  std::map<std::string, std::vector<float>> dense;
  std::map<std::string, std::map<int64_t, std::vector<float>>> tables;
};

// Adds a shard's part of `values` to a write.
void CutPart(const Values& values, const JobLayout& layout, int shard, v1::WriteHeader& header,
             v1::Chunk& chunk);

// `form` is a job's configuration in JSON, to which `shapes` adds the dense tensors.
v1::JobSpec MakeSpec(const std::string& form,
                     const std::map<std::string, std::vector<int64_t>>& shapes);

// One opening of a job, which follows service.proto as the real client does, with its retries. It
// waits without a thread. Not thread-safe, and only KeepRenewing may run beside another task.
class ModelClient {
 public:
  using Message = google::protobuf::Message;

  struct Written {
    v1::WriteResult result;
    // What was asked for. Its rows have their ids.
    v1::Chunk weights;
  };

  // Each operation is retried for `timeout`, unless `call` is interrupted.
  ModelClient(Dialer& dialer, Call call, absl::Duration timeout)
      : dialer_(dialer), call_(std::move(call)), timeout_(timeout) {}

  // The caller must then send the initial values, if opened() says so.
  Task<absl::Status> Open(const v1::OpenJobRequest& request);
  // Until `call` is interrupted or the job has dropped the worker.
  Task<> KeepRenewing(const Call& call) const;
  Task<> Close() const;

  // `header` gives the kind of write, and its options. Each try counts its `attempt` up, if it has
  // one. After an error the write may be in doubt.
  Task<absl::StatusOr<Written>> Write(const Values& values, v1::WriteHeader header);
  // The same, and reads those of the table's ids that `rows_on(shard)` gives.
  using RowsOn = std::function<v1::Rows(int)>;
  Task<absl::StatusOr<Written>> WriteAndLookUp(const Values& values, v1::WriteHeader header,
                                               RowsOn rows_on);
  // Stages a push on every shard, and goes before the commit.
  Task<absl::Status> Abandon(const Values& values);
  // The result of the latest write, or nothing if it did not commit.
  Task<absl::StatusOr<std::optional<v1::WriteResult>>> Resolve();

  // Any unary method of shard 0.
  Task<absl::Status> Ask(std::string_view method, const Message& request, Message& response) const;
  // Any method that reads. The answers are merged, so their pieces are end to end.
  Task<absl::Status> Read(int shard, std::string_view method, const Message& request,
                          Message& response) const;

  // One with the job's name and the cursor.
  template <class Request>
  Request NewRequest() const {
    Request request;
    request.set_job(job_);
    *request.mutable_cursor() = cursor_;
    return request;
  }
  void Reach(const v1::Cursor& cursor);
  void LearnLayout(const v1::JobLayout& layout);

  const v1::OpenJobResponse& opened() const { return opened_; }
  const JobLayout& layout() const { return *layout_; }
  const v1::Cursor& cursor() const { return cursor_; }
  const v1::Progress& seen() const { return seen_; }
  bool is_in_doubt() const { return is_in_doubt_; }

 private:
  using Attempt = absl::FunctionRef<Task<absl::Status>(const Call&)>;

  // Renews the lease before each try but the first, if `renews`.
  Task<absl::Status> Retry(bool renews, Attempt attempt) const;
  Task<absl::Status> AskOnce(int shard, std::string_view method, const Message& request,
                             Message& response, const Call& call) const;
  Task<absl::Status> Renew(const Call& call) const;
  Task<absl::StatusOr<Written>> Deliver(const Values& values, v1::WriteHeader header, bool commits);
  Task<absl::Status> TryWrite(const Values& values, const v1::WriteHeader& header, bool commits,
                              const Call& call, v1::Chunk& weights);
  void NoteResult(const v1::WriteResult& result);
  void NoteTold();

  Dialer& dialer_;
  const Call call_;
  const absl::Duration timeout_;
  std::string job_;
  v1::OpenJobResponse opened_;
  std::optional<JobLayout> layout_;
  v1::Cursor cursor_;
  v1::Progress seen_;
  // Of the latest write.
  int64_t sequence_ = 0;
  bool is_untold_push_ = false;
  bool is_in_doubt_ = false;
  RowsOn lookup_;
  std::optional<v1::WriteResult> result_;
};

}  // namespace paramd::server
