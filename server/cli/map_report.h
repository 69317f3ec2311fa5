#pragma once

#include <memory>

#include "client/cpp/session/cluster.h"
#include "nlohmann/json.hpp"
#include "server/cli/commands.h"

namespace paramd::cli {

// A cluster's map, with what its nodes say of themselves.
struct MapReport {
  v1::PartitionMap map;
  // As MapJson gives it.
  nlohmann::ordered_json json;
  // Of the nodes that answer.
  std::vector<ShardStatus> nodes;
};

absl::StatusOr<std::shared_ptr<const client::Cluster>> ConnectToCluster(const ClientFlags& flags);
// The cluster must have a map. Fails if no node answers.
absl::StatusOr<MapReport> ReportMap(const client::Cluster& cluster);
void PrintMap(const MapReport& report);

}  // namespace paramd::cli
