#include "server/storage/row_table.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/container/flat_hash_set.h"

namespace paramd::server {
namespace {

// An index entry of 17 bytes in a hash map that is at least seven sixteenths full.
constexpr int64_t kIndexBytesPerRow = 40;
// How far ahead of a probe the memory of a later one is asked for.
constexpr size_t kProbeAhead = 8;

}  // namespace

RowTable::RowTable(const v1::TableSpec& spec, uint64_t job_seed,
                   const kernels::OptimizerTraits& traits, MemoryPool& memory)
    : dim_(spec.dim()),
      state_slots_(traits.state_slots),
      has_average_(traits.has_average),
      has_norm_state_(traits.norm_scope == kernels::NormScope::kRow),
      row_floats_(dim_ * (1 + state_slots_) + (has_norm_state_ ? 1 : 0)),
      initializer_(spec, job_seed),
      memory_(memory) {}

RowTable::~RowTable() { memory_.Adjust(-row_count_ * row_bytes()); }

int64_t RowTable::row_bytes() const {
  return static_cast<int64_t>(row_floats_ * sizeof(float)) + kIndexBytesPerRow;
}

// Slab k holds the 2^k slots from 2^k - 1 on.
float* RowTable::RowAt(const Stripe& stripe, uint32_t slot) const {
  const uint64_t number = uint64_t{slot} + 1;
  const auto slab = std::bit_width(number) - 1;
  return stripe.slabs[slab].floats() + (number - (uint64_t{1} << slab)) * row_floats_;
}

RowTable::Place& RowTable::Touch(Stripe& stripe, int64_t id) {
  if (const auto found = stripe.index.find(id); found != stripe.index.end()) return found->second;
  const auto slot = static_cast<uint32_t>(stripe.index.size());
  if (const size_t slab_rows = size_t{1} << stripe.slabs.size(); slot == slab_rows - 1) {
    stripe.slabs.emplace_back(slab_rows * row_floats_ * sizeof(float));
  }
  initializer_.Fill(id, {RowAt(stripe, slot), dim_});
  return stripe.index.emplace(id, Place{slot, 0}).first->second;
}

void RowTable::CountNewRows(size_t rows) {
  if (rows == 0) return;
  row_count_ += static_cast<int64_t>(rows);
  memory_.Adjust(static_cast<int64_t>(rows) * row_bytes());
}

void RowTable::Lookup(std::span<const int64_t> ids, bool average, ElementType type,
                      char* to) const {
  const StripedPositions striped(ids);
  std::vector<float> initial(dim_);
  std::vector<const float*> rows;
  for (size_t s = 0; s < kStripes; ++s) {
    const std::span<const uint32_t> positions = striped.In(s);
    if (positions.empty()) continue;
    const Stripe& stripe = stripes_[s];
    const absl::ReaderMutexLock lock(&stripe.mu);
    // All probes first, so that the rows arrive in cache while the probes go on.
    rows.assign(positions.size(), nullptr);
    for (size_t i = 0; i < positions.size(); ++i) {
      if (i + kProbeAhead < positions.size())
        stripe.index.prefetch(ids[positions[i + kProbeAhead]]);
      const auto found = stripe.index.find(ids[positions[i]]);
      if (found == stripe.index.end()) continue;
      const bool from_average = average && has_average_ && found->second.updates > 0;
      rows[i] = RowAt(stripe, found->second.slot) + (from_average ? state_slots_ * dim_ : 0);
      __builtin_prefetch(rows[i]);
    }
    for (size_t i = 0; i < positions.size(); ++i) {
      if (rows[i] == nullptr) initializer_.Fill(ids[positions[i]], initial);
      EncodeElements({rows[i] != nullptr ? rows[i] : initial.data(), dim_}, type,
                     to + positions[i] * dim_ * ElementBytes(type));
    }
  }
}

int64_t RowTable::CountAbsent(std::span<const int64_t> ids) const {
  absl::flat_hash_set<int64_t> absent;
  for (const int64_t id : ids) {
    const Stripe& stripe = stripes_[StripeOf(id)];
    const absl::ReaderMutexLock lock(&stripe.mu);
    if (!stripe.index.contains(id)) absent.insert(id);
  }
  return static_cast<int64_t>(absent.size());
}

void RowTable::Assign(std::span<const int64_t> ids, const float* values) {
  const StripedPositions striped(ids);
  for (size_t s = 0; s < kStripes; ++s) {
    Stripe& stripe = stripes_[s];
    const absl::MutexLock lock(&stripe.mu);
    const size_t rows_before = stripe.index.size();
    for (const uint32_t position : striped.In(s)) {
      const uint32_t slot = Touch(stripe, ids[position]).slot;
      std::copy_n(values + position * dim_, dim_, RowAt(stripe, slot));
    }
    CountNewRows(stripe.index.size() - rows_before);
  }
}

void RowTable::Update(size_t stripe_number, std::span<const Row> gradients,
                      const kernels::Optimizer& optimizer, const kernels::Step& step) {
  std::vector<kernels::Segment> segments(gradients.size());
  Stripe& stripe = stripes_[stripe_number];
  const absl::MutexLock lock(&stripe.mu);
  const size_t rows_before = stripe.index.size();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (i + kProbeAhead < gradients.size()) stripe.index.prefetch(gradients[i + kProbeAhead].id);
    Place& place = Touch(stripe, gradients[i].id);
    if (place.updates < std::numeric_limits<uint32_t>::max()) ++place.updates;
    float* const row = RowAt(stripe, place.slot);
    segments[i] = {.weights = row,
                   .slot_stride = dim_,
                   .gradient = gradients[i].values,
                   .size = dim_,
                   .updates = place.updates,
                   .norm_state = has_norm_state_ ? row + row_floats_ - 1 : nullptr};
  }
  CountNewRows(stripe.index.size() - rows_before);
  optimizer.Update(step, segments);
}

}  // namespace paramd::server
