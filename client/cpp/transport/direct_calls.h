#pragma once

#include <memory>
#include <span>

#include "client/cpp/transport/calls.h"

namespace paramd::client {

// For methods that carry weights: one call to each of the links, started in their order. They use
// direct connections if all can, and gRPC otherwise. Fails only if it is interrupted.
absl::StatusOr<std::unique_ptr<Calls>> OpenDataCalls(std::span<const Link* const> links,
                                                     absl::Time deadline,
                                                     const Interrupt& interrupt);

}  // namespace paramd::client
