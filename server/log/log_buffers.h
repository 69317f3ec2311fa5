#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <new>

#include "common/base/file.h"

namespace paramd::server {

// Allocates and counts the buffers of all logs of a shard, which it must outlive. They are aligned
// for writes that bypass the cache. Thread-safe.
class LogBuffers {
 public:
  static constexpr size_t kBytes = size_t{1} << 20;

  struct Free {
    void operator()(char* data) const {
      --owner->count_;
      operator delete (data, std::align_val_t{kDiskBlockBytes});
    }
    LogBuffers* owner;
  };
  using Memory = std::unique_ptr<char, Free>;

  Memory Allocate() {
    auto* data = static_cast<char*>(operator new (kBytes, std::align_val_t{kDiskBlockBytes}));
    ++count_;
    return {data, Free{this}};
  }

  // Then each log makes do with a few.
  bool are_many() const { return count_ > kMany; }

 private:
  static constexpr int kMany = 32;

  std::atomic<int> count_ = 0;
};

}  // namespace paramd::server
