#include "server/storage/row_table.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

static_assert(kMaxDim <= kernels::Backend::kMaxRowFloats);

// Finding a row takes about as long as updating so many floats.
constexpr size_t kFloatsPerSearch = 16;

size_t RowFloats(size_t dim, const kernels::OptimizerTraits& traits,
                 const kernels::Backend& backend) {
  const size_t floats = RowTable::ImageFloats(dim, traits);
  // A GPU reads rows that start at multiples of 16 bytes in a quarter of the accesses.
  return backend.traits().device_bytes && dim % 4 == 0 ? (floats + 3) / 4 * 4 : floats;
}

std::optional<int64_t> ShareOfCap(const v1::TableSpec& spec, const kernels::OptimizerTraits& traits,
                                  const ShardResources& resources) {
  if (spec.max_rows() == 0 && spec.max_bytes() == 0) return std::nullopt;
  int64_t rows = kMaxRowsPerShard * resources.partition_count;
  if (spec.max_rows() > 0) rows = std::min(rows, spec.max_rows());
  if (spec.max_bytes() > 0) {
    rows = std::min(rows, spec.max_bytes() / RowTable::CappedRowBytes(spec, traits));
  }
  return rows / resources.partition_count +
         (resources.partition < rows % resources.partition_count ? 1 : 0);
}

}  // namespace

size_t RowTable::ImageFloats(size_t dim, const kernels::OptimizerTraits& traits) {
  return dim * (1 + traits.state_slots) + (traits.norm_scope == kernels::NormScope::kRow ? 1 : 0);
}

int64_t RowTable::CappedRowBytes(const v1::TableSpec& spec,
                                 const kernels::OptimizerTraits& traits) {
  return static_cast<int64_t>(ImageFloats(spec.dim(), traits) * sizeof(float)) +
         RowSlots::kOverheadBytes * (spec.admit_after() > 1 ? 1 + kCandidatesPerRow : 1);
}

RowTable::RowTable(const v1::TableSpec& spec, uint64_t job_seed,
                   const kernels::OptimizerTraits& traits, const ShardResources& resources)
    : name_(spec.name()),
      dim_(spec.dim()),
      state_slots_(traits.state_slots),
      has_average_(traits.has_average),
      has_norm_state_(traits.norm_scope == kernels::NormScope::kRow),
      admit_after_(spec.admit_after()),
      max_idle_steps_(spec.max_idle_steps() > 0 ? std::optional(spec.max_idle_steps())
                                                : std::nullopt),
      max_rows_(ShareOfCap(spec, traits, resources)),
      initializer_(std::make_shared<RowInitializer>(spec, job_seed)),
      resources_(resources),
      rows_(ImageFloats(dim_, traits), RowFloats(dim_, traits, resources.backend),
            max_idle_steps_ || max_rows_, resources) {
  if (admit_after_ > 1) candidates_.emplace(0, 0, max_idle_steps_ || max_rows_, resources);
}

std::shared_ptr<const RowInitializer> RowTable::initializer() const {
  const absl::ReaderMutexLock lock(&initializer_mu_);
  return initializer_;
}

void RowTable::SetInitializer(RowInitializer initializer) {
  const absl::MutexLock lock(&initializer_mu_);
  initializer_ = std::make_shared<RowInitializer>(std::move(initializer));
}

int64_t RowTable::MemoryBytes() const {
  return rows_.size() * rows_.slots().row_bytes() +
         (candidates_ ? candidates_->size() * RowSlots::kOverheadBytes : 0);
}

void RowTable::LookupStripes(const StripedIds& striped, size_t first, size_t end, bool average,
                             const kernels::Backend::TakeRow& put,
                             std::vector<uint32_t>& absent) const {
  const RowSlots& slots = rows_.slots();
  size_t count = 0;
  for (size_t s = first; s < end; ++s) count += striped.IdsIn(s).size();
  if (count == 0) return;
  std::vector<uint32_t> found(count);
  std::vector<uint32_t> present;
  std::vector<const float*> rows;
  present.reserve(count);
  rows.reserve(count);
  LockSet locks;
  for (size_t s = first; s < end; ++s) {
    const std::span<const int64_t> ids = striped.IdsIn(s);
    if (ids.empty()) continue;
    locks.ReaderLock(rows_.stripe(s).mu);
    rows_.stripe(s).index.FindAll(ids, found);
    for (size_t i = 0; i < ids.size(); ++i) {
      (found[i] == kNoSlot ? absent : present).push_back(striped.PositionsIn(s)[i]);
      if (found[i] == kNoSlot) continue;
      const bool from_average = average && has_average_ && slots.RecordAt(found[i]).updates > 0;
      rows.push_back(slots.At(found[i]) + (from_average ? state_slots_ * dim_ : 0));
    }
  }
  if (rows.empty()) return;
  resources_.backend.Gather(rows, dim_,
                            [&](size_t i, std::span<const float> row) { put(present[i], row); });
}

std::vector<uint32_t> RowTable::Lookup(std::span<const int64_t> ids, bool average, ElementType type,
                                       char* to) const {
  const kernels::Backend::TakeRow put = [&](size_t position, std::span<const float> row) {
    EncodeElements(row, type, to + position * dim_ * ElementBytes(type));
  };
  const StripedIds striped(ids);
  const std::shared_ptr<const RowInitializer> init = initializer();
  // By the first stripe of each batch.
  std::array<std::vector<uint32_t>, kStripes> absent;
  resources_.ForEachBatch(kStripes, ids.size() * dim_, [&](size_t first, size_t end) {
    LookupStripes(striped, first, end, average, put, absent[first]);
    std::vector<float> initial(absent[first].empty() ? 0 : dim_);
    for (const uint32_t position : absent[first]) {
      init->Fill(ids[position], initial);
      put(position, initial);
    }
  });
  std::vector<uint32_t> all;
  for (const std::vector<uint32_t>& some : absent) all.insert(all.end(), some.begin(), some.end());
  return all;
}

absl::StatusOr<RowSlots::Promise> RowTable::WithCandidates(RowSlots::Promise rows,
                                                           int64_t ids) const {
  if (!candidates_) return rows;
  // For every id, since even one that has a row may lose it before the write is applied.
  PARAMD_ASSIGN_OR_RETURN(
      RowSlots::Promise candidates,
      candidates_->slots().Reserve(ids, "admitting ids to table " + Quote(name_)));
  return RowSlots::Both(std::move(rows), std::move(candidates));
}

absl::StatusOr<RowSlots::Promise> RowTable::Reserve(std::span<const int64_t> ids) const {
  PARAMD_ASSIGN_OR_RETURN(RowSlots::Promise rows, rows_.Reserve(ids, name_));
  return WithCandidates(std::move(rows), std::ssize(ids));
}

int64_t RowTable::FindSlots(size_t stripe, StripeGradients& gradients) const {
  std::vector<int64_t> ids(gradients.rows.size());
  std::ranges::transform(gradients.rows, ids.begin(), &StripeGradients::Row::id);
  std::vector<uint32_t> found(ids.size());
  {
    const absl::ReaderMutexLock lock(&rows_.stripe(stripe).mu);
    rows_.stripe(stripe).index.FindAll(ids, found);
    gradients.removals = rows_.stripe(stripe).index.removals();
  }
  for (size_t i = 0; i < found.size(); ++i) gradients.rows[i].slot = found[i];
  return std::ranges::count(found, kNoSlot);
}

absl::StatusOr<RowSlots::Promise> RowTable::ReserveUpdate(std::span<const int64_t> ids,
                                                          float* values,
                                                          RowGradients& gradients) const {
  if (ids.empty()) return RowSlots::Promise();
  const auto count_absent = [&] {
    const StripedIds striped(ids);
    gradients.resize(kStripes);
    std::atomic<int64_t> absent = 0;
    resources_.threads.ParallelFor(kStripes, ids.size() * kFloatsPerSearch, [&](size_t s) {
      if (striped.IdsIn(s).empty()) return;
      gradients[s] = StripeGradients::Of(striped.IdsIn(s), striped.PositionsIn(s), values, dim_);
      absent += FindSlots(s, gradients[s]);
    });
    return absent.load();
  };
  PARAMD_ASSIGN_OR_RETURN(RowSlots::Promise rows,
                          rows_.Reserve(std::ssize(ids), count_absent, name_));
  return WithCandidates(std::move(rows), std::ssize(ids));
}

void RowTable::Assign(std::span<const int64_t> ids, const float* values) {
  const StripedIds striped(ids);
  resources_.ForEachBatch(kStripes, ids.size() * dim_, [&](size_t first, size_t end) {
    LockSet locks;
    std::vector<kernels::Backend::Move> moves;
    std::vector<uint32_t> found;
    std::vector<int64_t> absent;
    for (size_t s = first; s < end; ++s) {
      const std::span<const int64_t> assigned = striped.IdsIn(s);
      if (assigned.empty()) continue;
      RowStore::Stripe& stripe = rows_.stripe(s);
      locks.Lock(stripe.mu);
      found.resize(assigned.size());
      stripe.index.FindAll(assigned, found);
      absent.clear();
      for (size_t i = 0; i < found.size(); ++i) {
        if (found[i] == kNoSlot) absent.push_back(assigned[i]);
      }
      std::sort(absent.begin(), absent.end());
      absent.erase(std::unique(absent.begin(), absent.end()), absent.end());
      rows_.Add(stripe, absent, clock_);
      for (size_t i = 0; i < found.size(); ++i) {
        const uint32_t slot = found[i] != kNoSlot ? found[i] : stripe.index.Find(assigned[i]);
        stripe.index.MarkWritten(slot, clock_);
        moves.push_back({values + striped.PositionsIn(s)[i] * dim_, rows_.slots().At(slot), dim_});
      }
    }
    resources_.backend.Copy(moves);
  });
  if (candidates_) candidates_->Remove(ids);
}

void RowTable::Delete(std::span<const int64_t> ids) {
  rows_.Remove(ids);
  if (candidates_) candidates_->Remove(ids);
}

uint32_t RowTable::Hold(RowStore& store, int64_t id, uint32_t updates, int64_t idle) {
  RowIndex& index = store.stripe(StripeOf(id)).index;
  uint32_t slot = index.Find(id);
  const int64_t written_at = clock_ - idle;
  const bool moves = slot == kNoSlot || store.slots().RecordAt(slot).written_at != written_at;
  is_out_of_order_ |= moves && idle > 0;
  if (slot == kNoSlot) {
    store.slots().Take({&slot, 1});
    index.Insert(id, slot, written_at);
  }
  index.MarkWritten(slot, written_at);
  store.slots().RecordAt(slot).updates = updates;
  return slot;
}

void RowTable::Rewrite(std::span<const int64_t> ids,
                       absl::FunctionRef<void(size_t, HostRow&)> rewrite) {
  const std::shared_ptr<const RowInitializer> init = initializer();
  const size_t floats = rows_.image_floats();
  const StripedIds striped(ids);
  std::vector<int64_t> removed;
  for (size_t s = 0; s < kStripes; ++s) {
    const std::span<const int64_t> wanted = striped.IdsIn(s);
    if (wanted.empty()) continue;
    const std::vector<RowStore::Entry> found = rows_.Find(wanted);
    std::vector<float> before(found.size() * floats);
    rows_.Save(found, before.data());

    const absl::MutexLock lock(&rows_.stripe(s).mu);
    std::vector<float> after(wanted.size() * floats);
    std::vector<uint32_t> slots;
    for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
      HostRow row{std::span(after).subspan(slots.size() * floats, floats)};
      if (next < found.size() && found[next].id == wanted[i]) {
        std::copy_n(&before[next * floats], floats, row.image.begin());
        row = {row.image, found[next].updates, clock_ - found[next].written_at, true};
        ++next;
      } else {
        std::ranges::fill(row.image, 0.0F);
        init->Fill(wanted[i], row.image.first(dim_));
      }
      rewrite(striped.PositionsIn(s)[i], row);
      if (row.is_held) {
        slots.push_back(Hold(rows_, wanted[i], row.updates, row.idle));
      } else {
        removed.push_back(wanted[i]);
      }
    }
    if (!slots.empty()) rows_.WriteImages(slots, after.data());
  }
  rows_.Remove(removed);
}

void RowTable::SetCandidates(std::span<const int64_t> ids, std::span<const uint32_t> updates,
                             std::span<const int64_t> idle) {
  for (size_t i = 0; candidates_ && i < ids.size(); ++i) {
    const absl::MutexLock lock(&candidates_->stripe(StripeOf(ids[i])).mu);
    Hold(*candidates_, ids[i], updates[i], idle[i]);
  }
}

void RowTable::KeepAdmitted(size_t stripe_number, std::vector<int64_t>& ids) {
  RowStore::Stripe& stripe = candidates_->stripe(stripe_number);
  RowSlots& slots = candidates_->slots();
  const absl::MutexLock lock(&stripe.mu);
  std::vector<uint32_t> found(ids.size());
  stripe.index.FindAll(ids, found);
  std::vector<int64_t> unseen;
  std::vector<uint32_t> freed;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == kNoSlot) {
      unseen.push_back(ids[i]);
    } else if (++slots.RecordAt(found[i]).updates < admit_after_) {
      stripe.index.MarkWritten(found[i], clock_);
    } else {
      ids[freed.size()] = ids[i];
      stripe.index.Remove(freed.emplace_back(found[i]));
    }
  }
  ids.resize(freed.size());
  slots.Free(freed);
  for (const uint32_t slot : candidates_->Add(stripe, unseen, clock_)) {
    slots.RecordAt(slot).updates = 1;
  }
}

std::vector<uint32_t> RowTable::PresentSlots(size_t stripe,
                                             const StripeGradients& gradients) const {
  const RowIndex& index = rows_.stripe(stripe).index;
  const bool are_valid = gradients.removals == index.removals();
  std::vector<uint32_t> slots(gradients.rows.size(), kNoSlot);
  std::vector<int64_t> unknown;
  for (size_t i = 0; i < slots.size(); ++i) {
    const StripeGradients::Row& row = gradients.rows[i];
    if (are_valid && row.slot != kNoSlot) {
      slots[i] = row.slot;
      __builtin_prefetch(&rows_.slots().RecordAt(row.slot), /*rw=*/1);
    } else {
      unknown.push_back(row.id);
    }
  }
  if (unknown.empty()) return slots;
  std::vector<uint32_t> found(unknown.size());
  index.FindAll(unknown, found);
  auto next = found.begin();
  for (uint32_t& slot : slots) {
    if (slot == kNoSlot) slot = *next++;
  }
  return slots;
}

void RowTable::BeginUpdate(const RowGradients& gradients, size_t first, size_t end, LockSet& locks,
                           std::vector<kernels::Segment>& segments) {
  RowSlots& slots = rows_.slots();
  std::vector<int64_t> added;
  std::vector<int64_t> new_ids;
  std::vector<float*> new_rows;
  for (size_t s = first; s < end; ++s) {
    const std::vector<StripeGradients::Row>& rows = gradients[s].rows;
    if (rows.empty()) continue;
    RowStore::Stripe& stripe = rows_.stripe(s);
    locks.Lock(stripe.mu);
    std::vector<uint32_t> found = PresentSlots(s, gradients[s]);

    added.clear();
    for (size_t i = 0; i < rows.size(); ++i) {
      if (found[i] == kNoSlot) added.push_back(rows[i].id);
    }
    if (candidates_ && !added.empty()) KeepAdmitted(s, added);
    const std::vector<uint32_t> new_slots = rows_.Add(stripe, added, clock_);

    segments.reserve(segments.size() + rows.size());
    for (size_t i = 0, next_new = 0; i < rows.size(); ++i) {
      if (next_new < added.size() && added[next_new] == rows[i].id) {
        found[i] = new_slots[next_new++];
        new_ids.push_back(rows[i].id);
        new_rows.push_back(slots.At(found[i]));
      }
      if (found[i] == kNoSlot) continue;
      stripe.index.MarkWritten(found[i], clock_);
      uint32_t& updates = slots.RecordAt(found[i]).updates;
      if (updates < std::numeric_limits<uint32_t>::max()) ++updates;
      float* const row = slots.At(found[i]);
      segments.push_back(
          {.weights = row,
           .slot_stride = dim_,
           .gradient = rows[i].values,
           .size = dim_,
           .updates = updates,
           .norm_size = dim_,
           .norm_state = has_norm_state_ ? row + dim_ * (1 + state_slots_) : nullptr});
    }
  }
  if (new_rows.empty()) return;
  const std::shared_ptr<const RowInitializer> init = initializer();
  resources_.backend.Scatter(new_rows, dim_,
                             [&](size_t i, std::span<float> row) { init->Fill(new_ids[i], row); });
}

RowTable::Eviction RowTable::NextEviction() {
  if (!max_idle_steps_ && !max_rows_) return {};
  if (std::exchange(is_out_of_order_, false)) {
    rows_.FinishLoading();
    if (candidates_) candidates_->FinishLoading();
  }
  const int64_t idle_since =
      max_idle_steps_ ? clock_ - *max_idle_steps_ : std::numeric_limits<int64_t>::min();
  const int64_t most = max_rows_.value_or(kMaxRowsPerShard);
  std::vector<int64_t> ids = rows_.NextToEvict(idle_since, most);
  if (!ids.empty() || !candidates_) return {std::move(ids)};
  return {candidates_->NextToEvict(idle_since, most * kCandidatesPerRow), true};
}

void RowTable::Evict(const Eviction& eviction) {
  if (eviction.are_candidates) return candidates_->Remove(eviction.ids);
  rows_.Remove(eviction.ids);
  evicted_rows_ += std::ssize(eviction.ids);
}

}  // namespace paramd::server
