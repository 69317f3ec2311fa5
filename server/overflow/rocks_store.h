#pragma once

#include "common/base/file.h"
#include "server/storage/key_value_store.h"

namespace paramd::server {

// Empties `folder`, and returns what opens stores of RocksDB under it. Each removes its files when
// it is closed.
KeyValueStore::Open RocksStoresIn(const Path& folder);

}  // namespace paramd::server
