#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/memory_pool.h"

namespace paramd::server {

inline constexpr uint32_t kNoSlot = std::numeric_limits<uint32_t>::max();

// What the host knows of a row. The links are RowIndex's.
struct RowRecord {
  int64_t id;
  // On its table's clock.
  int64_t written_at;
  // Stops at its maximum, by when no rule tells one count from the next.
  uint32_t updates;
  uint32_t next_in_bucket;
  uint32_t older;
  uint32_t newer;
};

// The memory of one table's rows, and of their index. It is allocated while a write is staged, when
// it can still be refused, so that applying the write needs none. Rows never move. Thread-safe.
//
// Slots lie in slabs, each at most a sixteenth of all before it, so little is ever spare.
class RowSlots : public std::enable_shared_from_this<RowSlots> {
 public:
  // Its effect lasts while it lives.
  using Promise = std::shared_ptr<const void>;

  static constexpr int64_t kBucketsPerSlot = 2;
  // A record, its buckets, and a place in the list of free slots.
  static constexpr int64_t kOverheadBytes =
      sizeof(RowRecord) + (kBucketsPerSlot + 1) * sizeof(uint32_t);

  static Promise Both(Promise first, Promise second) {
    return std::make_shared<std::array<Promise, 2>>(
        std::array{std::move(first), std::move(second)});
  }

  RowSlots(size_t row_floats, MemoryPool& memory);

  // Covers the taking of so many slots.
  absl::StatusOr<Promise> Reserve(int64_t rows, const std::string& purpose);
  // For a write that counts on so many rows being there. Should they be freed before it is applied,
  // their slots are not promised to others.
  Promise HoldBackFreed(int64_t rows);
  // Fills `slots`. The first so many that it returns have been used before; the rest are all zero.
  size_t Take(std::span<uint32_t> slots);
  void Free(std::span<const uint32_t> slots);

  float* At(uint32_t slot) const {
    const Spot spot = Locate(slot);
    return starts_[spot.slab].values + spot.within * row_floats_;
  }
  RowRecord& RecordAt(uint32_t slot) const {
    const Spot spot = Locate(slot);
    return starts_[spot.slab].records[spot.within];
  }
  // `bucket` must be below kBucketsPerSlot times ever_taken().
  uint32_t& BucketAt(uint64_t bucket) const {
    const Spot spot = Locate(static_cast<uint32_t>(bucket / kBucketsPerSlot));
    return starts_[spot.slab].buckets[spot.within * kBucketsPerSlot + bucket % kBucketsPerSlot];
  }

  int64_t in_use() const { return in_use_; }
  int64_t ever_taken() const { return ever_taken_; }
  // By slot, up to ever_taken().
  std::vector<bool> WhichAreFree() const;
  int64_t row_bytes() const {
    return static_cast<int64_t>(row_floats_ * sizeof(float)) + kOverheadBytes;
  }

 private:
  static constexpr size_t kSlabsPerOctave = 16;
  static constexpr size_t kMaxSlabs = kSlabsPerOctave * 29;

  struct Slab {
    MemoryPool::Reservation reservation;
    // Empty if it lies in the memory of a slab before it.
    kernels::Memory values;
    kernels::Memory index;
    // How many more slabs that memory has room for.
    size_t followers = 0;
  };

  struct Starts {
    float* values;
    RowRecord* records;
    uint32_t* buckets;
  };

  struct Spot {
    size_t slab;
    size_t within;
  };

  Spot Locate(uint32_t slot) const {
    // As in a float: the exponent picks an octave, and the next four bits one of its slabs.
    const uint32_t granule = slot >> granule_bits_;
    const int octave = std::max<int>(static_cast<int>(std::bit_width(granule)) - 5, 0);
    return {kSlabsPerOctave * octave + (granule >> octave),
            slot & ((uint32_t{1} << (octave + granule_bits_)) - 1)};
  }

  // How many slots the first `slabs` slabs hold.
  int64_t SlotsIn(size_t slabs) const;
  int64_t Needed() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status Grow(const std::string& purpose) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status AddSlab(const std::string& purpose) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Also frees the slabs that nothing needs now.
  void Release(int64_t rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t row_floats_;
  // The smallest slab has 2^granule_bits_ slots.
  const int granule_bits_;
  MemoryPool& memory_;
  // These two change under `mu_`.
  std::atomic<int64_t> in_use_ = 0;
  std::atomic<int64_t> ever_taken_ = 0;
  // An entry is written before any of its slots is promised.
  std::array<Starts, kMaxSlabs> starts_{};

  mutable absl::Mutex mu_;
  int64_t promised_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t most_held_back_ ABSL_GUARDED_BY(mu_) = 0;
  // Slots that were freed under HoldBackFreed, which allows `most_held_back_` in all.
  int64_t held_back_ ABSL_GUARDED_BY(mu_) = 0;
  std::vector<uint32_t> free_ ABSL_GUARDED_BY(mu_);
  std::vector<Slab> slabs_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
