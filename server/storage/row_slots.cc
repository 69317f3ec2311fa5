#include "server/storage/row_slots.h"

#include <utility>

#include "proto/limits.h"
#include "proto/status.h"

namespace paramd::server {
namespace {

// An index entry of 17 bytes in a hash map that is at least seven sixteenths full.
constexpr int64_t kIndexBytesPerRow = 40;
constexpr size_t kSmallestSlabFloats = 4096;

}  // namespace

RowSlots::RowSlots(size_t row_floats, MemoryPool& memory)
    : row_floats_(row_floats),
      granule_bits_(static_cast<int>(std::bit_width(kSmallestSlabFloats / 2 / row_floats))),
      memory_(memory) {}

int64_t RowSlots::row_bytes() const {
  return static_cast<int64_t>(row_floats_ * sizeof(float)) + kIndexBytesPerRow;
}

int64_t RowSlots::SlotsIn(size_t slabs) const {
  const size_t octave = std::max<size_t>(slabs / kSlabsPerOctave, 1) - 1;
  return static_cast<int64_t>((slabs - kSlabsPerOctave * octave) << (octave + granule_bits_));
}

absl::StatusOr<RowSlots::Promise> RowSlots::Reserve(int64_t rows, const std::string& purpose) {
  if (rows == 0) return Promise();
  const absl::MutexLock lock(&mu_);
  promised_ += rows;
  if (absl::Status status = Grow(purpose); !status.ok()) {
    Release(rows);
    return status;
  }
  return Promise(this, [self = shared_from_this(), rows](const void* /*slots*/) {
    const absl::MutexLock releasing(&self->mu_);
    self->Release(rows);
  });
}

absl::Status RowSlots::Grow(const std::string& purpose) {
  const int64_t needed = taken_ + promised_;
  if (needed > kMaxRowsPerShard) {
    return Exhausted("%s would pass the limit of %d rows on one shard", purpose, kMaxRowsPerShard);
  }
  size_t count = slabs_.size();
  while (SlotsIn(count) < needed) ++count;
  // All at once first, so that a refusal says how much the write needs.
  const int64_t more_bytes = (SlotsIn(count) - SlotsIn(slabs_.size())) * row_bytes();
  PARAMD_RETURN_IF_ERROR(memory_.Reserve(0, purpose, more_bytes).status());

  while (slabs_.size() < count) {
    const int64_t slots = SlotsIn(slabs_.size() + 1) - SlotsIn(slabs_.size());
    Slab slab;
    PARAMD_ASSIGN_OR_RETURN(slab.reservation, memory_.Reserve(slots * row_bytes(), purpose));
    PARAMD_ASSIGN_OR_RETURN(slab.memory,
                            memory_.Allocate(slots * row_floats_ * sizeof(float), purpose));
    starts_[slabs_.size()] = slab.memory.floats();
    slabs_.push_back(std::move(slab));
  }
  return absl::OkStatus();
}

void RowSlots::Release(int64_t rows) {
  promised_ -= rows;
  while (!slabs_.empty() && SlotsIn(slabs_.size() - 1) >= taken_ + promised_) slabs_.pop_back();
}

}  // namespace paramd::server
