#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/placement/map_edit.h"

// The changes of a map that a node or an operator asks for.
namespace paramd::server {

// The versions of the protocol between nodes that this release speaks.
inline constexpr int kOldestProtocol = 1;
inline constexpr int kNewestProtocol = 1;

// What a node's flags say of its cluster. The last two count only for the first node.
struct ClusterShape {
  std::optional<int> replicas;
  std::optional<int> size;
  std::optional<int> partitions;
};

// For the first node.
absl::StatusOr<v1::PartitionMap> NewMap(uint64_t cluster_id, const ClusterShape& shape,
                                        const std::string& instruction_set);
// Adds a node that has started, or notes its new process. FAILED_PRECONDITION if it does not fit.
// The last one that the cluster waits for brings the partitions about.
absl::Status Admit(MapEdit& edit, const v1::ClusterNode& node, const ClusterShape& shape,
                   const std::string& instruction_set);
// Why the cluster has no partitions yet. OK if it could have.
absl::Status CheckCanForm(const v1::PartitionMap& map);
// The node is about to exit. Others take over wherever they can.
void HandOver(MapEdit& edit, uint64_t node);

absl::Status Resize(MapEdit& edit, int size);
absl::Status Drain(MapEdit& edit, const std::string& address);
// Puts spares to use while the cluster is below its size.
void UseSpares(MapEdit& edit);

}  // namespace paramd::server
