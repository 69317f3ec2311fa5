#pragma once

#include <functional>

#include "common/wire/wire_message.h"
#include "paramd/v1/changes.pb.h"
#include "server/checkpoint/temporaries.h"

namespace paramd::server {

// The most readers that can share one copy of a job's changes.
inline constexpr int kMaxChangeParts = 4096;

// Takes a ReadChangesResponse.
using SendChanges = std::function<Task<absl::Status>(MessageWriter&)>;

// Answers ReadChanges, in messages of about a chunk that are the same each time. It reads and calls
// `send` in Lane::kBulk.
Task<absl::Status> ReadChanges(const v1::ReadChangesRequest& request, Temporaries& temporaries,
                               const ShardResources& resources, const SendChanges& send,
                               const Call& call);

}  // namespace paramd::server
