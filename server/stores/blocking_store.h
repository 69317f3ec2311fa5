#pragma once

#include <string>

#include "server/cluster/map_store.h"

namespace paramd::server {

// A store whose calls block, and so must leave the lane of requests.
class BlockingStore : public MapStore {
 public:
  Task<absl::StatusOr<Entry>> Read(Executor& executor) final {
    co_await executor.SwitchTo(Lane::kFiles);
    co_return ReadNow();
  }

  Task<absl::StatusOr<bool>> Replace(const std::string& revision, const std::string& value,
                                     Executor& executor) final {
    co_await executor.SwitchTo(Lane::kFiles);
    co_return ReplaceNow(revision, value);
  }

 private:
  virtual absl::StatusOr<Entry> ReadNow() = 0;
  virtual absl::StatusOr<bool> ReplaceNow(const std::string& revision,
                                          const std::string& value) = 0;
};

}  // namespace paramd::server
