#include "server/storage/row_table.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/storage/host_copies.h"

namespace paramd::server {
namespace {

static_assert(kMaxDim <= kernels::Backend::kMaxRowFloats);

// How far ahead of a probe the memory of a later one is asked for.
constexpr size_t kProbeAhead = 8;

size_t RowFloats(size_t dim, const kernels::OptimizerTraits& traits,
                 const kernels::Backend& backend) {
  const size_t floats = RowTable::ImageFloats(dim, traits);
  // A GPU reads rows that start at multiples of 16 bytes in a quarter of the accesses.
  return backend.traits().device_bytes && dim % 4 == 0 ? (floats + 3) / 4 * 4 : floats;
}

}  // namespace

RowTable::RowTable(const v1::TableSpec& spec, uint64_t job_seed,
                   const kernels::OptimizerTraits& traits, const ShardResources& resources)
    : name_(spec.name()),
      dim_(spec.dim()),
      state_slots_(traits.state_slots),
      has_average_(traits.has_average),
      has_norm_state_(traits.norm_scope == kernels::NormScope::kRow),
      image_floats_(ImageFloats(dim_, traits)),
      initializer_(spec, job_seed),
      resources_(resources),
      slots_(std::make_shared<RowSlots>(RowFloats(dim_, traits, resources.backend),
                                        resources.memory)) {}

template <class Visit>
void RowTable::Probe(const Stripe& stripe, std::span<const int64_t> ids,
                     std::span<const uint32_t> positions, const Visit& visit) {
  for (size_t i = 0; i < positions.size(); ++i) {
    if (i + kProbeAhead < positions.size()) stripe.index.prefetch(ids[positions[i + kProbeAhead]]);
    const auto found = stripe.index.find(ids[positions[i]]);
    visit(positions[i], found == stripe.index.end() ? nullptr : &found->second);
  }
}

std::pair<RowTable::Place&, bool> RowTable::Touch(Stripe& stripe, int64_t id) {
  const auto [entry, is_new] = stripe.index.try_emplace(id);
  if (is_new) entry->second = {slots_->Take(), 0};
  return {entry->second, is_new};
}

void RowTable::Lookup(std::span<const int64_t> ids, bool average, ElementType type,
                      char* to) const {
  const auto put = [&](size_t position, std::span<const float> row) {
    EncodeElements(row, type, to + position * dim_ * ElementBytes(type));
  };
  const StripedPositions striped(ids);
  std::vector<uint32_t> absent;
  std::vector<uint32_t> present;
  std::vector<const float*> rows;
  const size_t batch = resources_.BatchSize(kStripes);
  for (size_t first = 0; first < kStripes; first += batch) {
    LockSet locks;
    present.clear();
    rows.clear();
    for (size_t s = first; s < first + batch; ++s) {
      if (striped.In(s).empty()) continue;
      locks.ReaderLock(stripes_[s].mu);
      Probe(stripes_[s], ids, striped.In(s), [&](uint32_t position, const Place* place) {
        (place == nullptr ? absent : present).push_back(position);
        if (place == nullptr) return;
        const bool from_average = average && has_average_ && place->updates > 0;
        rows.push_back(slots_->At(place->slot) + (from_average ? state_slots_ * dim_ : 0));
      });
    }
    if (rows.empty()) continue;
    resources_.backend.Gather(rows, dim_,
                              [&](size_t i, std::span<const float> row) { put(present[i], row); });
  }
  std::vector<float> initial(absent.empty() ? 0 : dim_);
  for (const uint32_t position : absent) {
    initializer_.Fill(ids[position], initial);
    put(position, initial);
  }
}

absl::StatusOr<RowSlots::Promise> RowTable::ReserveAbsent(std::span<const int64_t> ids) {
  const StripedPositions striped(ids);
  int64_t count = 0;
  absl::flat_hash_set<int64_t> absent;
  for (size_t s = 0; s < kStripes; ++s) {
    if (striped.In(s).empty()) continue;
    absent.clear();
    const absl::ReaderMutexLock lock(&stripes_[s].mu);
    Probe(stripes_[s], ids, striped.In(s), [&](uint32_t position, const Place* place) {
      if (place == nullptr && absent.insert(ids[position]).second) ++count;
    });
  }
  return slots_->Reserve(count,
                         absl::StrCat("adding ", Count(count, "row"), " to table ", Quote(name_)));
}

void RowTable::Assign(std::span<const int64_t> ids, const float* values) {
  const StripedPositions striped(ids);
  resources_.ForEachBatch(kStripes, ids.size() * dim_, [&](size_t first, size_t end) {
    LockSet locks;
    std::vector<kernels::Backend::Move> moves;
    for (size_t s = first; s < end; ++s) {
      locks.Lock(stripes_[s].mu);
      for (const uint32_t position : striped.In(s)) {
        const uint32_t slot = Touch(stripes_[s], ids[position]).first.slot;
        moves.push_back({values + position * dim_, slots_->At(slot), dim_});
      }
    }
    resources_.backend.Copy(moves);
  });
}

void RowTable::BeginUpdate(const StripedRows& gradients, size_t first, size_t end, LockSet& locks,
                           std::vector<kernels::Segment>& segments) {
  std::vector<int64_t> new_ids;
  std::vector<float*> new_rows;
  for (size_t s = first; s < end; ++s) {
    const std::vector<Row>& rows = gradients[s];
    if (rows.empty()) continue;
    Stripe& stripe = stripes_[s];
    locks.Lock(stripe.mu);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i + kProbeAhead < rows.size()) stripe.index.prefetch(rows[i + kProbeAhead].id);
      const auto [place, is_new] = Touch(stripe, rows[i].id);
      if (place.updates < std::numeric_limits<uint32_t>::max()) ++place.updates;
      float* const row = slots_->At(place.slot);
      if (is_new) {
        new_ids.push_back(rows[i].id);
        new_rows.push_back(row);
      }
      segments.push_back(
          {.weights = row,
           .slot_stride = dim_,
           .gradient = rows[i].values,
           .size = dim_,
           .updates = place.updates,
           .norm_size = dim_,
           .norm_state = has_norm_state_ ? row + dim_ * (1 + state_slots_) : nullptr});
    }
  }
  if (new_rows.empty()) return;
  resources_.backend.Scatter(
      new_rows, dim_, [&](size_t i, std::span<float> row) { initializer_.Fill(new_ids[i], row); });
}

std::vector<RowTable::Entry> RowTable::List(size_t stripe, int64_t slot_limit) const {
  std::vector<Entry> entries;
  {
    const absl::ReaderMutexLock lock(&stripes_[stripe].mu);
    entries.reserve(stripes_[stripe].index.size());
    for (const auto& [id, place] : stripes_[stripe].index) {
      if (place.slot < slot_limit) entries.push_back({id, place.slot, place.updates});
    }
  }
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return a.slot < b.slot; });
  return entries;
}

std::vector<RowTable::Entry> RowTable::Find(std::span<const int64_t> ids) const {
  const StripedPositions striped(ids);
  std::vector<Entry> entries;
  for (size_t s = 0; s < kStripes; ++s) {
    if (striped.In(s).empty()) continue;
    const absl::ReaderMutexLock lock(&stripes_[s].mu);
    Probe(stripes_[s], ids, striped.In(s), [&](uint32_t position, const Place* place) {
      if (place != nullptr) entries.push_back({ids[position], place->slot, place->updates});
    });
  }
  return entries;
}

size_t RowTable::ImageFloats(size_t dim, const kernels::OptimizerTraits& traits) {
  return dim * (1 + traits.state_slots) + (traits.norm_scope == kernels::NormScope::kRow ? 1 : 0);
}

void RowTable::SaveRows(std::span<const Entry> rows, float* images) const {
  std::vector<const float*> from(rows.size());
  ForEachWidth(image_floats(), [&](size_t offset, size_t width) {
    for (size_t i = 0; i < rows.size(); ++i) from[i] = slots_->At(rows[i].slot) + offset;
    resources_.backend.Gather(from, width, [&](size_t i, std::span<const float> row) {
      std::copy(row.begin(), row.end(), images + i * image_floats() + offset);
    });
  });
}

absl::Status RowTable::LoadRows(std::span<const int64_t> ids, std::span<const uint32_t> updates,
                                const float* images) {
  PARAMD_ASSIGN_OR_RETURN(const RowSlots::Promise promise, ReserveAbsent(ids));
  std::vector<float*> to(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    Stripe& stripe = stripes_[StripeOf(ids[i])];
    const absl::MutexLock lock(&stripe.mu);
    Place& place = Touch(stripe, ids[i]).first;
    place.updates = updates[i];
    to[i] = slots_->At(place.slot);
  }
  ForEachWidth(image_floats(), [&](size_t offset, size_t width) {
    resources_.backend.Scatter(to, width, [&](size_t i, std::span<float> row) {
      std::copy_n(images + i * image_floats() + offset, width, row.begin());
    });
    for (float*& row : to) row += width;
  });
  return absl::OkStatus();
}

}  // namespace paramd::server
