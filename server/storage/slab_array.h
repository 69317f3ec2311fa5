#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/memory.h"

namespace paramd::server {

// An array of up to 2^32 items that grows and shrinks at its end, and whose items never move. They
// lie in slabs, each at most a sixteenth of all before it, so little is ever spare.
//
// Not thread-safe, except that At may be called for items that stay.
class SlabArray {
 public:
  using Allocate = absl::FunctionRef<absl::StatusOr<kernels::Memory>(size_t bytes)>;

  // The smallest slab has 2^granule_bits items.
  SlabArray(size_t item_bytes, int granule_bits, bool is_host_memory)
      : item_bytes_(item_bytes), granule_bits_(granule_bits), is_host_memory_(is_host_memory) {}

  template <class Item>
  Item* At(uint32_t item) const {
    const size_t slab = SlabOf(item);
    const int bits = OctaveOf(item) + granule_bits_;
    return reinterpret_cast<Item*>(starts_[slab] +
                                   (item & ((uint32_t{1} << bits) - 1)) * item_bytes_);
  }

  int64_t capacity() const { return ItemsIn(slabs_.size()); }
  // The nearest capacities that it can have.
  int64_t RoundUp(int64_t items) const { return items <= 0 ? 0 : ItemsIn(SlabOf(items - 1) + 1); }
  int64_t RoundDown(int64_t items) const { return items <= 0 ? 0 : ItemsIn(SlabOf(items)); }

  // New items have any content.
  absl::Status Grow(int64_t items, Allocate allocate);
  void Shrink(int64_t items);

 private:
  static constexpr size_t kSlabsPerOctave = 16;
  static constexpr size_t kMaxSlabs = kSlabsPerOctave * 29;

  struct Slab {
    // Empty if it lies in the memory of a slab before it.
    kernels::Memory memory;
    // How many more slabs that memory has room for.
    size_t followers = 0;
  };

  // As in a float: the exponent picks an octave, and the next four bits one of its slabs.
  int OctaveOf(uint64_t item) const {
    return std::max<int>(static_cast<int>(std::bit_width(item >> granule_bits_)) - 5, 0);
  }
  size_t SlabOf(uint64_t item) const {
    return kSlabsPerOctave * OctaveOf(item) + (item >> (granule_bits_ + OctaveOf(item)));
  }
  // How many items the first `slabs` slabs hold.
  int64_t ItemsIn(size_t slabs) const;
  size_t BytesOf(size_t slab) const { return (ItemsIn(slab + 1) - ItemsIn(slab)) * item_bytes_; }

  const size_t item_bytes_;
  const int granule_bits_;
  const bool is_host_memory_;
  std::array<std::byte*, kMaxSlabs> starts_{};
  std::vector<Slab> slabs_;
};

}  // namespace paramd::server
