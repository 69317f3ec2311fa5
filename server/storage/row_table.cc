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
// Candidates get this fraction of `cache_bytes`.
constexpr int64_t kCandidateShare = 4;

template <class Item>
std::vector<Item> Joined(const std::array<std::vector<Item>, kStripes>& parts) {
  std::vector<Item> all;
  for (const std::vector<Item>& some : parts) all.insert(all.end(), some.begin(), some.end());
  return all;
}

// Their slots, with new rows for the absent ones. The stripe must be locked.
std::vector<uint32_t> FindOrAdd(TieredRows& rows, size_t stripe, std::span<const int64_t> ids) {
  std::vector<uint32_t> slots = rows.hot().Find(stripe, ids);
  std::vector<int64_t> absent;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] == kNoSlot) absent.push_back(ids[i]);
  }
  if (absent.empty()) return slots;
  std::ranges::sort(absent);
  absent.erase(std::unique(absent.begin(), absent.end()), absent.end());
  rows.Add(stripe, absent);
  return rows.hot().Find(stripe, ids);
}

}  // namespace

int64_t RowTable::CappedRowBytes(const v1::TableSpec& spec, const RowFormat& format,
                                 int64_t overhead_bytes) {
  return static_cast<int64_t>(format.Floats(RowView::kStored) * sizeof(float)) +
         overhead_bytes * (spec.admit_after() > 1 ? 1 + kCandidatesPerRow : 1);
}

RowTable::RowTable(const v1::TableSpec& spec, uint64_t job_seed,
                   const kernels::OptimizerTraits& traits, const ShardResources& resources)
    : spec_(spec),
      format_(spec, traits),
      seed_(MixText(Mix(~job_seed), spec.name())),
      resources_(resources),
      initializer_(std::make_shared<RowInitializer>(spec, job_seed)) {
  CountOverheadAs(RowSlots::kOverheadBytes);
  TieredRows::Options rows{name(), format_, evicts()};
  TieredRows::Options candidates{name(), RowFormat(), evicts()};
  if (const int64_t share = spec.cache_bytes() / resources.partition_count;
      spec.cache_bytes() > 0) {
    candidates.cache_bytes = spec.admit_after() > 1 ? share / kCandidateShare : 0;
    rows.cache_bytes = share - *candidates.cache_bytes;
  }
  rows_ = TieredRows::Create(std::move(rows), resources);
  if (spec.admit_after() > 1) candidates_ = TieredRows::Create(std::move(candidates), resources);
}

void RowTable::CountOverheadAs(int64_t bytes) {
  if (spec_.max_rows() == 0 && spec_.max_bytes() == 0) return;
  int64_t rows = spec_.max_rows() > 0 ? std::min(spec_.max_rows(), kMaxStep) : kMaxStep;
  if (spec_.max_bytes() > 0) {
    rows = std::min(rows, spec_.max_bytes() / CappedRowBytes(spec_, format_, bytes));
  }
  max_rows_ = rows / resources_.partition_count +
              (resources_.partition < rows % resources_.partition_count ? 1 : 0);
}

std::shared_ptr<const RowInitializer> RowTable::initializer() const {
  const absl::ReaderMutexLock lock(&initializer_mu_);
  return initializer_;
}

void RowTable::SetInitializer(RowInitializer initializer) {
  const absl::MutexLock lock(&initializer_mu_);
  initializer_ = std::make_shared<RowInitializer>(std::move(initializer));
}

void RowTable::SetClock(int64_t clock) {
  rows_->hot().SetClock(clock);
  if (candidates_ != nullptr) candidates_->hot().SetClock(clock);
}

void RowTable::StartJournals() {
  rows_->journal().Start();
  if (candidates_ != nullptr) candidates_->journal().Start();
}

int64_t RowTable::MemoryBytes() const {
  const auto bytes = [](const RowSlots& slots) { return slots.in_use() * slots.row_bytes(); };
  return bytes(rows_->hot().slots()) + (candidates_ ? bytes(candidates_->hot().slots()) : 0);
}

int64_t RowTable::TotalBytes() const {
  return size() * rows_->hot().slots().row_bytes() +
         (candidates_ ? candidates_->size() * RowSlots::kOverheadBytes : 0);
}

absl::Status RowTable::disk_fault() const {
  absl::Status fault = rows_->disk_fault();
  if (candidates_ != nullptr) fault.Update(candidates_->disk_fault());
  return fault;
}

template <class Put>
void RowTable::LookupStripes(const StripedIds& striped, size_t first, size_t end, RowView view,
                             bool keeps, const Put& put, std::vector<uint32_t>& missing) const {
  const RowStore& hot = rows_->hot();
  size_t count = 0;
  for (size_t s = first; s < end; ++s) count += striped.IdsIn(s).size();
  if (count == 0) return;
  std::vector<uint32_t> slots(count);
  std::vector<uint32_t> places(count);
  size_t present = 0;
  LockSet locks;
  for (size_t s = first; s < end; ++s) {
    const std::span<const int64_t> ids = striped.IdsIn(s);
    if (ids.empty()) continue;
    locks.ReaderLock(hot.stripe(s).mu);
    const auto found = std::span(slots).subspan(present, ids.size());
    hot.stripe(s).index.FindAll(ids, found);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (found[i] == kNoSlot) {
        missing.push_back(striped.PositionsIn(s)[i]);
      } else {
        slots[present] = found[i];
        places[present++] = striped.PositionsIn(s)[i];
      }
    }
  }
  slots.resize(present);
  if (keeps && rows_->has_spilled()) {
    for (const uint32_t slot : slots) hot.MarkUsed(slot);
  }
  hot.Read(slots, view, [&](size_t i, size_t, std::span<const float> row) { put(places[i], row); });
}

absl::StatusOr<std::vector<uint32_t>> RowTable::Lookup(std::span<const int64_t> ids, bool average,
                                                       ElementType type, char* to,
                                                       bool keeps) const {
  const auto put = [&, bytes = dim() * ElementBytes(type)](size_t position,
                                                           std::span<const float> row) {
    EncodeElements(row, type, to + position * bytes);
  };
  const std::shared_ptr<const RowInitializer> init = initializer();
  const auto put_initial = [&](const std::vector<uint32_t>& positions) {
    std::vector<float> initial(positions.empty() ? 0 : dim());
    for (const uint32_t position : positions) {
      init->Fill(ids[position], initial);
      put(position, initial);
    }
  };
  const RowView view = average ? RowView::kAverage : RowView::kWeights;
  const StripedIds striped(ids);
  // By the first stripe of each batch.
  std::array<std::vector<uint32_t>, kStripes> missing;
  resources_.ForEachBatch(kStripes, ids.size() * dim(), [&](size_t first, size_t end) {
    LookupStripes(striped, first, end, view, keeps, put, missing[first]);
    if (!rows_->has_spilled()) put_initial(missing[first]);
  });
  std::vector<uint32_t> absent = Joined(missing);
  if (absent.empty() || !rows_->has_spilled()) return absent;

  std::vector<int64_t> wanted(absent.size());
  for (size_t i = 0; i < absent.size(); ++i) wanted[i] = ids[absent[i]];
  PARAMD_RETURN_IF_ERROR(rows_->Read(
      wanted, view, keeps,
      [&](size_t i, std::span<const float> row) { put(std::exchange(absent[i], kNoSlot), row); }));
  std::erase(absent, kNoSlot);
  put_initial(absent);
  return absent;
}

absl::StatusOr<RowTable::Promise> RowTable::HoldCandidates(
    const std::shared_ptr<const StripedIds>& ids, Use use, std::vector<int64_t> wanted) const {
  const std::string doing = "admitting ids to table " + Quote(name());
  // For every id, since even one that has a row may lose it before the write is applied.
  auto count = static_cast<int64_t>(ids->size());
  if (use == Use::kDelete && !candidates_->has_spilled()) count = 0;
  PARAMD_ASSIGN_OR_RETURN(Promise slots, use == Use::kRenew
                                             ? candidates_->hot().slots().Reserve(count, doing)
                                             : candidates_->Reserve(count, doing));
  if (use != Use::kRenew && count > 0) PARAMD_RETURN_IF_ERROR(candidates_->Fetch(wanted));
  return slots;
}

absl::StatusOr<RowTable::Promise> RowTable::Hold(
    const std::shared_ptr<const StripedIds>& ids, Use use, bool is_push,
    absl::FunctionRef<std::vector<int64_t>()> find_missing) const {
  // Its step may have to evict rows that are on disk, and could not be refused then.
  if (evicts() && use != Use::kRenew) {
    const absl::Status fault = disk_fault();
    if (absl::IsDataLoss(fault)) resources_.row_budget.NoteDamage();
    if (!fault.ok()) return WithCode(fault, absl::StatusCode::kUnavailable);
  }
  // Before the search for rows, since an id that has one then may soon have a candidate instead.
  Promise promise = candidates_ != nullptr ? candidates_->Pin(ids, use == Use::kRenew) : nullptr;
  std::vector<int64_t> missing;
  if (use != Use::kSetCandidates) {
    promise = RowSlots::Both(promise, rows_->Pin(ids, use == Use::kRenew));
    RowSlots& slots = rows_->hot().slots();
    // Before the search, or a row could go unnoticed between the two.
    if (use != Use::kDelete) {
      promise = RowSlots::Both(promise, slots.HoldBackFreed(static_cast<int64_t>(ids->size())));
    }
    if (use != Use::kDelete || rows_->has_spilled()) missing = find_missing();
    if (const int64_t count = std::ssize(missing); count > 0) {
      const std::string doing = "adding " + Count(count, "row") + " to table " + Quote(name());
      PARAMD_ASSIGN_OR_RETURN(const Promise room, use == Use::kRenew
                                                      ? slots.Reserve(count, doing)
                                                      : rows_->Reserve(count, doing));
      promise = RowSlots::Both(promise, room);
      if (use != Use::kRenew) PARAMD_RETURN_IF_ERROR(rows_->Fetch(missing));
    }
  }
  if (candidates_ == nullptr) return promise;
  // A push does not look at the candidate of an id that has a row, and evicting that removes both.
  if (!is_push) missing.assign(ids->all().begin(), ids->all().end());
  PARAMD_ASSIGN_OR_RETURN(const Promise candidates, HoldCandidates(ids, use, std::move(missing)));
  return RowSlots::Both(promise, candidates);
}

absl::StatusOr<RowTable::Promise> RowTable::Reserve(std::span<const int64_t> ids, Use use) const {
  const auto striped = std::make_shared<const StripedIds>(ids);
  return Hold(striped, use, /*is_push=*/false, [&] { return rows_->FindMissing(*striped); });
}

std::vector<int64_t> RowTable::FindSlots(size_t stripe, StripeGradients& gradients) const {
  const RowStore& hot = rows_->hot();
  std::vector<int64_t> ids(gradients.rows.size());
  std::ranges::transform(gradients.rows, ids.begin(), &StripeGradients::Row::id);
  std::vector<uint32_t> found;
  {
    const absl::ReaderMutexLock lock(&hot.stripe(stripe).mu);
    found = hot.Find(stripe, ids);
    gradients.removals = hot.stripe(stripe).index.removals();
  }
  std::vector<int64_t> missing;
  for (size_t i = 0; i < found.size(); ++i) {
    gradients.rows[i].slot = found[i];
    if (found[i] == kNoSlot) missing.push_back(ids[i]);
  }
  return missing;
}

absl::StatusOr<RowTable::Promise> RowTable::ReserveUpdate(std::span<const int64_t> ids,
                                                          float* values,
                                                          RowGradients& gradients) const {
  if (ids.empty()) return Promise();
  const auto striped = std::make_shared<const StripedIds>(ids);
  return Hold(striped, Use::kWrite, /*is_push=*/true, [&] {
    gradients.resize(kStripes);
    std::array<std::vector<int64_t>, kStripes> missing;
    resources_.threads.ParallelFor(kStripes, ids.size() * kFloatsPerSearch, [&](size_t s) {
      if (striped->IdsIn(s).empty()) return;
      gradients[s] = StripeGradients::Of(striped->IdsIn(s), striped->PositionsIn(s), values, dim());
      missing[s] = FindSlots(s, gradients[s]);
    });
    return Joined(missing);
  });
}

void RowTable::Assign(std::span<const int64_t> ids, const float* values, int64_t position) {
  RowStore& hot = rows_->hot();
  const StripedIds striped(ids);
  resources_.ForEachBatch(kStripes, ids.size() * dim(), [&](size_t first, size_t end) {
    LockSet locks;
    hot.LockToChange(
        first, end, [&](size_t s) { return !striped.IdsIn(s).empty(); }, locks);
    std::vector<kernels::Backend::Move> moves;
    for (size_t s = first; s < end; ++s) {
      for (size_t i = 0; const uint32_t slot : FindOrAdd(*rows_, s, striped.IdsIn(s))) {
        hot.MarkWritten(slot);
        const float* from = values + striped.PositionsIn(s)[i++] * dim();
        if (format_.is_narrow()) {
          format_.Write(from, RowView::kWeights, hot.slots().At(slot));
        } else {
          moves.push_back({from, hot.slots().At(slot), dim()});
        }
      }
    }
    resources_.backend.Copy(moves);
  });
  // A stripe at a time, since a write's memory has no room for another list of all its ids.
  for (size_t s = 0; s < kStripes; ++s) {
    std::vector<RowAge> written;
    for (const int64_t id : striped.IdsIn(s)) written.push_back({clock(), id});
    rows_->NoteWritten(written, position);
  }
  if (candidates_ != nullptr) candidates_->Remove(striped, position);
}

void RowTable::Delete(std::span<const int64_t> ids, int64_t position) {
  const StripedIds striped(ids);
  rows_->Remove(striped, position);
  if (candidates_ != nullptr) candidates_->Remove(striped, position);
}

void RowTable::DeleteCandidates(std::span<const int64_t> ids, int64_t position) {
  if (candidates_ != nullptr) candidates_->Remove(StripedIds(ids), position);
}

void RowTable::Rewrite(std::span<const int64_t> ids, int64_t position,
                       absl::FunctionRef<void(size_t, HostRow&)> rewrite) {
  RowStore& hot = rows_->hot();
  const std::shared_ptr<const RowInitializer> init = initializer();
  const size_t floats = format_.Floats(RowView::kImage);
  const StripedIds striped(ids);
  std::vector<RowAge> written;
  std::vector<int64_t> removed;
  for (size_t s = 0; s < kStripes; ++s) {
    const std::span<const int64_t> wanted = striped.IdsIn(s);
    if (wanted.empty()) continue;
    LockSet locks;
    hot.LockToChange(s, locks);
    std::vector<uint32_t> slots = hot.Find(s, wanted);
    std::erase(slots, kNoSlot);
    HostRows before;
    hot.Read(slots, RowView::kImage, before);

    HostRows after;
    after.values.resize(wanted.size() * floats);
    for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
      HostRow row{std::span(after.values).subspan(after.size() * floats, floats)};
      if (next < before.size() && before.ids[next] == wanted[i]) {
        std::copy_n(&before.values[next * floats], floats, row.image.begin());
        row = {row.image, before.updates[next], clock() - before.written_at[next], true};
        ++next;
      } else {
        std::ranges::fill(row.image, 0.0F);
        init->Fill(wanted[i], row.image.first(dim()));
      }
      rewrite(striped.PositionsIn(s)[i], row);
      if (row.is_held) {
        after.Add(wanted[i], row.updates, clock() - row.idle);
      } else {
        removed.push_back(wanted[i]);
      }
    }
    slots = FindOrAdd(*rows_, s, after.ids);
    for (size_t i = 0; i < slots.size(); ++i) {
      hot.SetCounts(slots[i], after.updates[i], after.written_at[i]);
      written.push_back({after.written_at[i], after.ids[i]});
    }
    hot.Write(slots, RowView::kImage, after.values.data());
  }
  rows_->NoteWritten(written, position);
  rows_->Remove(StripedIds(removed), position);
}

void RowTable::SetCandidates(std::span<const int64_t> ids, std::span<const uint32_t> updates,
                             std::span<const int64_t> idle, int64_t position) {
  if (candidates_ == nullptr) return;
  const StripedIds striped(ids);
  std::vector<RowAge> written;
  for (size_t s = 0; s < kStripes; ++s) {
    LockSet locks;
    candidates_->hot().LockToChange(s, locks);
    for (size_t i = 0; const uint32_t slot : FindOrAdd(*candidates_, s, striped.IdsIn(s))) {
      const size_t place = striped.PositionsIn(s)[i++];
      written.push_back({clock() - idle[place], ids[place]});
      candidates_->hot().SetCounts(slot, updates[place], written.back().written_at);
    }
  }
  candidates_->NoteWritten(written, position);
}

void RowTable::BeginStep(int64_t position) {
  step_position_ = position;
  rows_->Tick();
  if (candidates_ != nullptr) candidates_->Tick();
}

void RowTable::KeepAdmitted(size_t stripe, std::vector<int64_t>& ids) {
  RowStore& hot = candidates_->hot();
  LockSet locks;
  hot.LockToChange(stripe, locks);
  const std::vector<uint32_t> found = hot.Find(stripe, ids);
  std::vector<int64_t> unseen;
  std::vector<uint32_t> admitted;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == kNoSlot) {
      unseen.push_back(ids[i]);
    } else if (++hot.slots().RecordAt(found[i]).updates < spec_.admit_after()) {
      hot.MarkWritten(found[i]);
    } else {
      ids[admitted.size()] = ids[i];
      admitted.push_back(found[i]);
    }
  }
  ids.resize(admitted.size());
  candidates_->Remove(stripe, admitted, step_position_);
  for (const uint32_t slot : candidates_->Add(stripe, unseen))
    hot.slots().RecordAt(slot).updates = 1;
}

std::vector<uint32_t> RowTable::PresentSlots(size_t stripe,
                                             const StripeGradients& gradients) const {
  const RowStore& hot = rows_->hot();
  const bool are_valid = gradients.removals == hot.stripe(stripe).index.removals();
  std::vector<uint32_t> slots(gradients.rows.size(), kNoSlot);
  std::vector<int64_t> unknown;
  for (size_t i = 0; i < slots.size(); ++i) {
    const StripeGradients::Row& row = gradients.rows[i];
    if (are_valid && row.slot != kNoSlot) {
      slots[i] = row.slot;
      __builtin_prefetch(&hot.slots().RecordAt(row.slot).updates, /*rw=*/1);
      __builtin_prefetch(&hot.slots().GroupOf(row.slot));
    } else {
      unknown.push_back(row.id);
    }
  }
  if (unknown.empty()) return slots;
  const std::vector<uint32_t> found = hot.Find(stripe, unknown);
  auto next = found.begin();
  for (uint32_t& slot : slots) {
    if (slot == kNoSlot) slot = *next++;
  }
  return slots;
}

void RowTable::BeginUpdate(const RowGradients& gradients, size_t first, size_t end, LockSet& locks,
                           NarrowUpdate& narrow, std::vector<kernels::Segment>& segments) {
  RowStore& hot = rows_->hot();
  const RowSlots& slots = hot.slots();
  const size_t width = dim();
  const size_t norm_at = width * (1 + format_.state_slots());
  hot.LockToChange(
      first, end, [&](size_t s) { return !gradients[s].rows.empty(); }, locks);
  std::vector<int64_t> added;
  std::vector<int64_t> new_ids;
  std::vector<float*> new_rows;
  for (size_t s = first; s < end; ++s) {
    const std::vector<StripeGradients::Row>& rows = gradients[s].rows;
    if (rows.empty()) continue;
    std::vector<uint32_t> found = PresentSlots(s, gradients[s]);
    added.clear();
    for (size_t i = 0; i < rows.size(); ++i) {
      if (found[i] == kNoSlot) added.push_back(rows[i].id);
    }
    if (candidates_ != nullptr && !added.empty()) KeepAdmitted(s, added);
    const std::vector<uint32_t> new_slots = rows_->Add(s, added);

    if (format_.is_narrow()) narrow.Expect(format_, rows.size());
    segments.reserve(segments.size() + rows.size());
    for (size_t i = 0, next_new = 0; i < rows.size(); ++i) {
      const bool is_new = next_new < added.size() && added[next_new] == rows[i].id;
      if (is_new) found[i] = new_slots[next_new++];
      if (found[i] == kNoSlot) continue;
      RowRecord& record = slots.RecordAt(found[i]);
      hot.MarkWritten(found[i], record);
      if (record.updates < std::numeric_limits<uint32_t>::max()) ++record.updates;
      float* row = slots.At(found[i]);
      if (format_.is_narrow()) {
        row =
            narrow.Widen(row, Mix(Mix(seed_ ^ static_cast<uint64_t>(rows[i].id)) + record.updates));
      }
      if (is_new) {
        new_ids.push_back(rows[i].id);
        new_rows.push_back(row);
      }
      segments.push_back({.weights = row,
                          .slot_stride = width,
                          .gradient = rows[i].values,
                          .size = width,
                          .updates = record.updates,
                          .norm_size = width,
                          .norm_state = format_.has_norm_state() ? row + norm_at : nullptr});
    }
  }
  if (new_rows.empty()) return;
  const std::shared_ptr<const RowInitializer> init = initializer();
  resources_.backend.Scatter(new_rows, width,
                             [&](size_t i, std::span<float> row) { init->Fill(new_ids[i], row); });
}

absl::StatusOr<RowTable::Eviction> RowTable::NextEviction() {
  if (!evicts()) return Eviction();
  const int64_t idle_since = spec_.max_idle_steps() > 0 ? clock() - spec_.max_idle_steps()
                                                        : std::numeric_limits<int64_t>::min();
  const int64_t most = max_rows_.value_or(kMaxStep);
  PARAMD_ASSIGN_OR_RETURN(std::vector<int64_t> ids, rows_->NextToEvict(idle_since, most));
  if (!ids.empty() || candidates_ == nullptr) return Eviction{std::move(ids)};
  PARAMD_ASSIGN_OR_RETURN(ids, candidates_->NextToEvict(idle_since, most * kCandidatesPerRow));
  return Eviction{std::move(ids), true};
}

absl::Status RowTable::Evict(const Eviction& eviction, int64_t position) {
  const StripedIds ids(eviction.ids);
  // A load of state can have left an id with both a row and a candidate.
  if (candidates_ != nullptr) PARAMD_RETURN_IF_ERROR(candidates_->RemoveAnywhere(ids, position));
  if (eviction.are_candidates) return absl::OkStatus();
  PARAMD_RETURN_IF_ERROR(rows_->RemoveAnywhere(ids, position));
  evicted_rows_ += std::ssize(eviction.ids);
  return absl::OkStatus();
}

void RowTable::Trim() {
  rows_->Trim();
  if (candidates_ != nullptr) candidates_->Trim();
}

}  // namespace paramd::server
