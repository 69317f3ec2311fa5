#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "paramd/v1/service.pb.h"
#include "server/base/memory_pool.h"

namespace paramd::server {

// What the readers of compressed pulls have of one block, so that each can be sent the change from
// that. Readers that have the same values share a copy, so those of a sync job cost no more than
// one. It is only a cache: a reader without a copy gets exact weights. Not thread-safe.
class PulledCopies {
 public:
  struct Request {
    const v1::CompressedPull& pull;
    // The version that the reader says that it has.
    uint64_t version;
    MemoryPool& memory;
  };

  struct Answer {
    // Empty if the reader needs the weights themselves.
    std::string change;
    // Of what the reader then has, or 0 if no copy is kept.
    uint64_t version = 0;
  };

  // `updates` is the block's count.
  Answer Pull(const Request& request, std::span<const float> weights, int64_t updates);
  // Forgets those that are so far behind that one compressed change would not bring them close.
  void DropReadersBehind(int64_t updates);

 private:
  struct Copy {
    uint64_t version;
    std::shared_ptr<const MemoryPool::Cached> values;
  };

  struct Reader {
    uint64_t id;
    int64_t updates = 0;
    std::shared_ptr<const Copy> newest = nullptr;
    // What it has if the last answer was lost.
    std::shared_ptr<const Copy> earlier = nullptr;
  };

  Reader& FindOrAdd(uint64_t id);
  // Null if there is no memory for it.
  std::shared_ptr<const Copy> Share(std::vector<float> values, MemoryPool& memory) const;

  std::vector<Reader> readers_;
};

}  // namespace paramd::server
