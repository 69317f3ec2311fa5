#pragma once

#include <memory>

#include "server/checkpoint/data_folder.h"
#include "server/cli/commands.h"
#include "server/rpc/server.h"

namespace paramd::cli {

// What a node with --cluster needs beside a fixed shard's. All are null without that flag.
struct Membership {
  std::unique_ptr<server::MapStore> store;
  // The node's own, within the data folder.
  std::unique_ptr<server::DataFolder> folder;
};

// Refuses flags that contradict each other. It touches no file but the store's credentials.
absl::StatusOr<Membership> ReadMembership(const ServeFlags& flags, bool is_insecure,
                                          server::Server::Options& options);
// Puts the node's own folder in place of `options.node.folder`, which it may import from. Without
// --cluster it refuses a data folder that such a node has used.
absl::Status OpenNodeFolder(const ServeFlags& flags, Membership& membership,
                            server::Server::Options& options);

}  // namespace paramd::cli
