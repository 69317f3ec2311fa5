#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/session/cluster.h"
#include "client/cpp/transport/grpc_calls.h"
#include "paramd/v1/changes.pb.h"

namespace paramd::client {

// A call of OpenChanges. The shards keep their copy of the changes as long as this lasts.
// Not thread-safe.
class ChangeCall {
 public:
  explicit ChangeCall(std::shared_ptr<const Cluster> cluster)
      : cluster_(std::move(cluster)), calls_(cluster_->interrupt()) {}

  // Call it once. It does not retry.
  absl::Status Open(const v1::OpenChangesRequest& request);
  const v1::OpenChangesResponse& opened() const { return response_; }

 private:
  const std::shared_ptr<const Cluster> cluster_;
  v1::OpenChangesResponse response_;
  GrpcCalls calls_;
};

// The answers of all shards to ReadChanges for one part of a copy, side by side, at the reader's
// pace. Streams that break go on where they were. Not thread-safe, but each part may have a thread.
class ChangeScan {
 public:
  // `id` is that of a ChangeCall that lasts as long as this. If it is empty, there are no answers.
  ChangeScan(std::shared_ptr<const Cluster> cluster, const std::string& id, int part = 0);

  // Null at the end. It lasts until the next call.
  absl::StatusOr<const v1::ReadChangesResponse*> Next();

 private:
  struct Stream {
    v1::ReadChangesResponse response;
    // A stream that starts again has the same answers. These count them.
    int64_t given = 0;
    int64_t received = 0;
    bool has_ended = false;
  };

  void Start();
  absl::StatusOr<const v1::ReadChangesResponse*> Receive();

  const std::shared_ptr<const Cluster> cluster_;
  v1::ReadChangesRequest request_;
  std::vector<Stream> streams_;
  // The shard of each call.
  std::vector<int> shards_;
  std::optional<GrpcCalls> calls_;
};

// Whether an error of ChangeScan::Next says that a shard no longer has the copy, as after a
// restart. A new ChangeCall makes another.
bool IsLostCopy(const absl::Status& status);

}  // namespace paramd::client
