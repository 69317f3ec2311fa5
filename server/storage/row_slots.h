#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/storage/memory_pool.h"

namespace paramd::server {

// The memory of one table's rows. It is allocated while a write is staged, when it can still be
// refused, so that applying the write needs none. Rows never move. Thread-safe.
//
// Slots lie in slabs, each at most a sixteenth of all before it, so little is ever spare.
class RowSlots : public std::enable_shared_from_this<RowSlots> {
 public:
  // While it lives, that many calls to Take are covered.
  using Promise = std::shared_ptr<const void>;

  RowSlots(size_t row_floats, MemoryPool& memory);

  absl::StatusOr<Promise> Reserve(int64_t rows, const std::string& purpose);
  // A slot whose floats are all zero.
  uint32_t Take() { return static_cast<uint32_t>(taken_++); }

  float* At(uint32_t slot) const {
    // As in a float: the exponent picks an octave, and the next four bits one of its slabs.
    const uint32_t granule = slot >> granule_bits_;
    const int octave = std::max<int>(static_cast<int>(std::bit_width(granule)) - 5, 0);
    const uint32_t within = slot & ((uint32_t{1} << (octave + granule_bits_)) - 1);
    return starts_[kSlabsPerOctave * octave + (granule >> octave)] + within * row_floats_;
  }

  int64_t taken() const { return taken_; }
  // With its share of the table's index.
  int64_t row_bytes() const;

 private:
  static constexpr size_t kSlabsPerOctave = 16;
  static constexpr size_t kMaxSlabs = kSlabsPerOctave * 29;

  struct Slab {
    MemoryPool::Reservation reservation;
    kernels::Memory memory;
  };

  // How many slots the first `slabs` slabs hold.
  int64_t SlotsIn(size_t slabs) const;
  absl::Status Grow(const std::string& purpose) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Also frees the slabs that nothing needs now.
  void Release(int64_t rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t row_floats_;
  // The smallest slab has 2^granule_bits_ slots.
  const int granule_bits_;
  MemoryPool& memory_;
  std::atomic<int64_t> taken_ = 0;
  // An entry is written before any of its slots is promised.
  std::array<float*, kMaxSlabs> starts_{};

  absl::Mutex mu_;
  int64_t promised_ ABSL_GUARDED_BY(mu_) = 0;
  std::vector<Slab> slabs_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
