#pragma once

#include <string>

#include "client/cpp/transport/calls.h"
#include "client/cpp/transport/owned_connection.h"

namespace paramd::client {

// Opens a direct connection to the link's shard, with shared memory if that is wanted and can be
// had. `peer` is as gRPC writes it.
absl::StatusOr<OwnedConnection> DialDirect(const Link& link, const std::string& peer,
                                           absl::Time deadline, const Interrupt& interrupt);

}  // namespace paramd::client
