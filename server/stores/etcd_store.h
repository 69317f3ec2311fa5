#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/cluster/map_store.h"
#include "server/stores/http_client.h"

namespace paramd::server {

// One key of etcd, through the JSON form of its v3 API. `urls` are those of its members.
std::unique_ptr<MapStore> MakeEtcdStore(std::vector<std::string> urls, const std::string& key,
                                        StoreCredentials credentials);

}  // namespace paramd::server
