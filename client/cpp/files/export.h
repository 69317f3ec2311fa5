#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/session/cluster.h"
#include "paramd/client.h"

// Reads one step of a job from all shards into ExportFiles.
namespace paramd::client {

// As Client::Export.
absl::StatusOr<Exported> Export(const std::shared_ptr<const Cluster>& cluster,
                                const std::string& job, const std::string& path,
                                const ExportOptions& options);

}  // namespace paramd::client
