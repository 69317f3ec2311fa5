#include "server/storage/slab_array.h"

#include "common/base/status.h"
#include "kernels/cpu/pages.h"

namespace paramd::server {
namespace {

constexpr size_t kMappedOctaveBytes = size_t{1} << 20;

}  // namespace

int64_t SlabArray::ItemsIn(size_t slabs) const {
  const size_t octave = std::max<size_t>(slabs / kSlabsPerOctave, 1) - 1;
  return static_cast<int64_t>((slabs - kSlabsPerOctave * octave) << (octave + granule_bits_));
}

absl::Status SlabArray::Grow(int64_t items, Allocate allocate) {
  while (capacity() < items) {
    const size_t number = slabs_.size();
    const size_t bytes = BytesOf(number);
    Slab slab;
    if (number > 0 && slabs_.back().followers > 0) {
      slab.followers = slabs_.back().followers - 1;
      starts_[number] = starts_[number - 1] + bytes;
    } else if (bytes > 0) {
      // Host memory is free until it is written, and one mapping for a whole octave gets huge pages
      // long before each of its slabs would.
      const bool is_octave = is_host_memory_ && number % kSlabsPerOctave == 0 &&
                             bytes * kSlabsPerOctave >= kMappedOctaveBytes;
      slab.followers = is_octave ? kSlabsPerOctave - 1 : 0;
      PARAMD_ASSIGN_OR_RETURN(slab.memory, allocate(bytes * (1 + slab.followers)));
      starts_[number] = slab.memory.data();
    }
    slabs_.push_back(std::move(slab));
  }
  return absl::OkStatus();
}

void SlabArray::Shrink(int64_t items) {
  while (!slabs_.empty() && ItemsIn(slabs_.size() - 1) >= items) {
    const size_t last = slabs_.size() - 1;
    if (slabs_[last].memory.data() == nullptr) {
      kernels::ReleasePages(starts_[last], BytesOf(last) * (1 + slabs_[last].followers));
    }
    slabs_.pop_back();
  }
}

}  // namespace paramd::server
