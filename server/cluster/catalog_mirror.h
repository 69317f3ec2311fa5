#pragma once

#include <string>

#include "server/cluster/remote_folder.h"

// Keeps the leader's catalog on the other copies of partition 0, so that any of them can lead.
namespace paramd::server {

// The leader's end. It blocks.
absl::StatusOr<peer::ReadCatalogResponse> ReadCatalog(const DataFolder& folder,
                                                      const peer::ReadCatalogRequest& request);

// Makes the job's catalog in `folder` equal to the source's, or with an empty name all. If it is
// cut short, what is there is a catalog that a crash of the leader could have left.
Task<absl::Status> MirrorCatalog(const RemoteFolder& source, const DataFolder& folder,
                                 const std::string& job, const Call& call);

}  // namespace paramd::server
