#pragma once

#include <memory>
#include <string>

#include "server/cluster/map_store.h"
#include "server/stores/http_client.h"

namespace paramd::server {

// One ConfigMap of the API server at `url`. It is made if it is missing, and otherwise only its
// binaryData changes.
std::unique_ptr<MapStore> MakeKubernetesStore(const std::string& url, const std::string& space,
                                              const std::string& name,
                                              StoreCredentials credentials);

}  // namespace paramd::server
