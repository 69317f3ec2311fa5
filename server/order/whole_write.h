#pragma once

#include "absl/status/status.h"
#include "paramd/v1/service.pb.h"
#include "server/order/node.h"
#include "server/step/call.h"

// Writes that arrive in one message, which only a cluster of one shard can take.
namespace paramd::server {

// `patient` bounds the wait for the other ranks of a sync job.
absl::Status PushWhole(Node& node, const v1::PushRequest& request, const Call& call,
                       const Call& patient, v1::PushResponse& response);
absl::Status AssignWhole(Node& node, const v1::AssignRequest& request, const Call& call,
                         v1::AssignResponse& response);

}  // namespace paramd::server
