#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/data/change_call.h"
#include "common/form/job_layout.h"
#include "paramd/changes.h"

namespace paramd::client {

// Gathers the shards' answers for one copy of changes into batches. Not thread-safe.
class ChangeBatches {
 public:
  // `call` is open.
  ChangeBatches(const std::shared_ptr<const Cluster>& cluster, std::unique_ptr<ChangeCall> call);

  const v1::OpenChangesResponse& opened() const { return call_->opened(); }
  // Without its cursor and `reset`. Call it until a batch is complete, or it fails.
  absl::StatusOr<Change> Next();

 private:
  // A tensor of which some pieces have come.
  struct Gathering {
    ChangedTensor tensor;
    int64_t words = 0;
  };

  // These return the bytes that they have added to `change`.
  absl::StatusOr<int64_t> TakePiece(const v1::Tensor& piece, Change& change);
  absl::StatusOr<int64_t> TakeRows(const v1::Rows& rows, Change& change);
  absl::StatusOr<int64_t> Take(const v1::ReadChangesResponse& response, Change& change);
  absl::Status Complete(Change& change) const;

  const std::unique_ptr<ChangeCall> call_;
  const JobLayout layout_;
  ChangeScan scan_;
  std::map<std::string, Gathering> gathering_;
  // The words of tensors, rows and deleted ids that have been announced and have not come.
  int64_t missing_ = 0;
};

}  // namespace paramd::client
