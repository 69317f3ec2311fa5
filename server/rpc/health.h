#pragma once

#include <span>
#include <string_view>

#include "server/node/methods.h"

// gRPC's standard health checks. Its own service for them brings threads that compete with ours for
// every socket, which costs each call a wake-up.
namespace paramd::server {

inline constexpr std::string_view kHealthService = "grpc.health.v1.Health";
inline constexpr std::string_view kParameterService = "paramd.v1.ParameterService";

std::span<const Method> HealthMethods();

}  // namespace paramd::server
