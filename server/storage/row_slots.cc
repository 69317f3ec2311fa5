#include "server/storage/row_slots.h"

#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "kernels/cpu/pages.h"

namespace paramd::server {
namespace {

static_assert(kMaxRowsPerShard < kNoSlot);

constexpr size_t kSmallestSlabBytes = 8192;
constexpr size_t kMappedOctaveBytes = size_t{2} << 20;

}  // namespace

RowSlots::RowSlots(size_t row_floats, MemoryPool& memory)
    : row_floats_(row_floats),
      granule_bits_(static_cast<int>(std::bit_width(kSmallestSlabBytes / row_bytes()))),
      memory_(memory) {}

int64_t RowSlots::SlotsIn(size_t slabs) const {
  const size_t octave = std::max<size_t>(slabs / kSlabsPerOctave, 1) - 1;
  return static_cast<int64_t>((slabs - kSlabsPerOctave * octave) << (octave + granule_bits_));
}

int64_t RowSlots::Needed() const {
  return std::max(ever_taken_.load(), in_use_ + promised_ + held_back_);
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

RowSlots::Promise RowSlots::HoldBackFreed(int64_t rows) {
  const absl::MutexLock lock(&mu_);
  most_held_back_ += rows;
  return Promise(this, [self = shared_from_this(), rows](const void* /*slots*/) {
    const absl::MutexLock releasing(&self->mu_);
    self->most_held_back_ -= rows;
    self->held_back_ = std::min(self->held_back_, self->most_held_back_);
  });
}

size_t RowSlots::Take(std::span<uint32_t> slots) {
  if (slots.empty()) return 0;
  const absl::MutexLock lock(&mu_);
  const size_t used = std::min(slots.size(), free_.size());
  std::copy(free_.end() - static_cast<ptrdiff_t>(used), free_.end(), slots.begin());
  free_.resize(free_.size() - used);
  int64_t next = ever_taken_;
  for (uint32_t& slot : slots.subspan(used)) slot = static_cast<uint32_t>(next++);
  ever_taken_ = next;
  in_use_ += std::ssize(slots);
  return used;
}

void RowSlots::Free(std::span<const uint32_t> slots) {
  if (slots.empty()) return;
  const absl::MutexLock lock(&mu_);
  free_.insert(free_.end(), slots.begin(), slots.end());
  in_use_ -= std::ssize(slots);
  held_back_ = std::min(held_back_ + std::ssize(slots), most_held_back_);
}

std::vector<bool> RowSlots::WhichAreFree() const {
  const absl::MutexLock lock(&mu_);
  std::vector<bool> is_free(ever_taken_);
  for (const uint32_t slot : free_) is_free[slot] = true;
  return is_free;
}

absl::Status RowSlots::Grow(const std::string& purpose) {
  const int64_t needed = Needed();
  if (needed > kMaxRowsPerShard) {
    return Exhausted("%s would pass the limit of %d rows on one shard", purpose, kMaxRowsPerShard);
  }
  size_t count = slabs_.size();
  while (SlotsIn(count) < needed) ++count;
  if (count == slabs_.size()) return absl::OkStatus();
  // All at once first, so that a refusal says how much the write needs.
  const int64_t more = SlotsIn(count) - SlotsIn(slabs_.size());
  PARAMD_RETURN_IF_ERROR(
      memory_.Reserve(0, purpose, more * row_bytes(), more * kOverheadBytes).status());
  while (slabs_.size() < count) PARAMD_RETURN_IF_ERROR(AddSlab(purpose));
  return absl::OkStatus();
}

absl::Status RowSlots::AddSlab(const std::string& purpose) {
  const int64_t slots = SlotsIn(slabs_.size() + 1) - SlotsIn(slabs_.size());
  Slab slab;
  PARAMD_ASSIGN_OR_RETURN(
      slab.reservation,
      memory_.Reserve(slots * row_bytes(), purpose, /*spare_bytes=*/0, slots * kOverheadBytes));
  const size_t number = slabs_.size();
  if (number > 0 && slabs_.back().followers > 0) {
    const Starts& last = starts_[number - 1];
    starts_[number] = {last.values + slots * row_floats_, last.records + slots,
                       last.buckets + slots * kBucketsPerSlot};
    slab.followers = slabs_.back().followers - 1;
    slabs_.push_back(std::move(slab));
    return absl::OkStatus();
  }

  // Host memory is free until it is written, and one mapping for a whole octave gets huge pages
  // long before each of its slabs would.
  const bool is_octave = memory_.is_host_memory() && number % kSlabsPerOctave == 0 &&
                         slots * kSlabsPerOctave * kOverheadBytes >= kMappedOctaveBytes;
  slab.followers = is_octave ? kSlabsPerOctave - 1 : 0;
  const size_t room = slots * (1 + slab.followers);
  if (row_floats_ > 0) {
    PARAMD_ASSIGN_OR_RETURN(slab.values,
                            memory_.Allocate(room * row_floats_ * sizeof(float), purpose));
  }
  try {
    slab.index =
        kernels::AllocatePages(room * (sizeof(RowRecord) + kBucketsPerSlot * sizeof(uint32_t)));
  } catch (const kernels::OutOfMemory& error) {
    return Exhausted("%s needs more memory, but %s", purpose, error.what());
  }
  auto* const records = reinterpret_cast<RowRecord*>(slab.index.data());
  starts_[number] = {slab.values.floats(), records, reinterpret_cast<uint32_t*>(records + room)};
  slabs_.push_back(std::move(slab));
  return absl::OkStatus();
}

void RowSlots::Release(int64_t rows) {
  promised_ -= rows;
  while (!slabs_.empty() && SlotsIn(slabs_.size() - 1) >= Needed()) slabs_.pop_back();
}

}  // namespace paramd::server
