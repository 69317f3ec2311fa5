#pragma once

#include <memory>
#include <string>

#include "server/cluster/map_store.h"
#include "server/stores/http_client.h"

namespace paramd::server {

// The store that a value of --cluster names. It connects only when it is first used. With
// `is_insecure` it may lie beyond loopback without TLS.
absl::StatusOr<std::unique_ptr<MapStore>> OpenStore(const std::string& where,
                                                    StoreCredentials credentials, bool is_insecure);

}  // namespace paramd::server
