#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "paramd/v1/changes.pb.h"

namespace paramd::server {

// How a follower's shard reads changes from the trainers. Thread-safe.
class ChangeSource {
 public:
  using Take = absl::FunctionRef<absl::Status(const v1::ReadChangesResponse&)>;

  virtual ~ChangeSource() = default;

  // Blocks until `take` has had all shards' answers for that part of the changes.
  virtual absl::Status Read(const v1::OpenChangesResponse& changes, int part, Take take) = 0;
};

}  // namespace paramd::server
