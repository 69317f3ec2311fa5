#pragma once

#include <memory>
#include <optional>

#include "server/access/access.h"
#include "server/cli/commands.h"
#include "server/rpc/server.h"

namespace paramd::cli {

// Sets the read-only token, or its file, from the flags, the variables or the folder.
void ChooseReadTokens(const ServeFlags& flags, server::Access::Options& options);

// The shard's credentials, from `flags` and the environment. Fails if strangers could use one of
// its ports, or read a token on its way, unless that has been allowed.
absl::StatusOr<std::unique_ptr<server::Access>> OpenAccess(const ServeFlags& flags,
                                                           const server::Server::Options& place,
                                                           const std::optional<Address>& http);

}  // namespace paramd::cli
