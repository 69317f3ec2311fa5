#pragma once

#include "absl/status/status.h"
#include "grpcpp/support/status.h"
#include "paramd/direct/v1/direct.pb.h"

// Carries a status and its ErrorDetail to the caller. Over gRPC that is as standard status details.
namespace paramd {

// How `shard` ends a call. An error names the shard in its text and in its detail, and is
// shortened to what any client accepts. -1 is for a node that speaks for none of its partitions.
absl::Status AsAnswerOf(int shard, const absl::Status& status);

// These two take what AsAnswerOf gave.
grpc::Status ToGrpc(const absl::Status& answer);
direct::v1::Status ToDirect(const absl::Status& answer);

absl::Status FromGrpc(const grpc::Status& status);
absl::Status FromDirect(const direct::v1::Status& status);

}  // namespace paramd
