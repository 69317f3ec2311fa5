#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace paramd::client {

// The blocks that a worker's compressed pulls have given, on which the next ones build.
// Thread-safe.
class HeldWeights {
 public:
  struct Block {
    uint64_t version;
    std::vector<float> values;
  };

  // Null if there is none. `offset` is that of its first element.
  std::shared_ptr<const Block> Find(int tensor, int64_t offset) const {
    const absl::MutexLock lock(&mu_);
    const auto found = blocks_.find({tensor, offset});
    return found == blocks_.end() ? nullptr : found->second;
  }

  void Set(int tensor, int64_t offset, std::shared_ptr<const Block> block) {
    const absl::MutexLock lock(&mu_);
    blocks_[{tensor, offset}] = std::move(block);
  }

 private:
  mutable absl::Mutex mu_;
  std::map<std::pair<int, int64_t>, std::shared_ptr<const Block>> blocks_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::client
