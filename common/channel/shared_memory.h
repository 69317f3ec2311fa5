#pragma once

#include <memory>
#include <optional>
#include <span>

#include "common/base/limits.h"
#include "common/channel/unique_fd.h"
#include "paramd/direct/v1/direct.pb.h"

// The memory that a direct connection's two ends share on one host, and how it gets from the shard
// to the client. It has no name, so it goes with the last process that maps it. Whatever fails here
// only leaves the connection without it.
namespace paramd {

// Slots for large messages, some for each direction. The other end can write to all of it at any
// time, but cannot resize it. Immutable.
class SharedMemory {
 public:
  enum class Direction { kToShard, kToClient };

  // While one is filled and one is read, the third hides the time that news of either takes.
  static constexpr size_t kSlots = 3;
  // A chunk, with its last row and the other fields.
  static constexpr size_t kSlotBytes = kChunkBytes + kChunkBytes / 16;
  static constexpr size_t kBytes = 2 * kSlots * kSlotBytes;

  static std::optional<SharedMemory> Map(const UniqueFd& file);

  std::span<char> Slot(Direction direction, size_t slot) const {
    return {start_.get() + (static_cast<size_t>(direction) * kSlots + slot) * kSlotBytes,
            kSlotBytes};
  }

 private:
  std::shared_ptr<char> start_;
};

// The shard's side. Not thread-safe.
class MemoryOffer {
 public:
  static std::optional<MemoryOffer> Open();

  const direct::v1::Offer& message() const { return message_; }
  // Sends new memory to the client, which must have made its request by now.
  std::optional<SharedMemory> Grant() const;

 private:
  UniqueFd socket_;
  direct::v1::Offer message_;
};

// The client's side. Not thread-safe.
class MemoryRequest {
 public:
  // Empty on another host, or in another network namespace.
  static std::optional<MemoryRequest> Send(const direct::v1::Offer& offer);

  // Once the shard has had its turn to grant it.
  std::optional<SharedMemory> Take() const;

 private:
  UniqueFd socket_;
};

}  // namespace paramd
