#include "server/storage/row_store.h"

#include <algorithm>
#include <array>

#include "common/base/limits.h"
#include "server/storage/host_copies.h"
#include "server/storage/row_budget.h"

namespace paramd::server {
namespace {

// Times are clamped so often that the age of any row still fits in 32 bits.
constexpr int64_t kClampInterval = kMaxIdleSteps / 2;

size_t PaddedFloats(const RowFormat& format, const kernels::Backend& backend) {
  const size_t floats = format.Floats(RowView::kStored);
  // A GPU reads rows that start at multiples of 16 bytes in a quarter of the accesses.
  return backend.traits().device_bytes && format.dim() % 4 == 0 ? (floats + 3) / 4 * 4 : floats;
}

}  // namespace

RowStore::RowStore(const RowFormat& format, const ShardResources& resources)
    : format_(format),
      backend_(resources.backend),
      slots_(std::make_shared<RowSlots>(PaddedFloats(format, backend_), resources.memory,
                                        resources.row_budget.row_bytes())) {
  for (size_t s = 0; s < kStripes; ++s) stripes_.emplace_back(*slots_, s);
}

int64_t RowStore::Clamped(int64_t written_at) const {
  return std::max(written_at, clock_ / kClampInterval * kClampInterval - kMaxIdleSteps);
}

bool RowStore::Tick() {
  if (++clock_ % kClampInterval != 0) return false;
  const absl::MutexLock lock(&slots_mu_);
  for (uint32_t slot = 0; slot < slots_->end(); ++slot) {
    const RowRecord& record = slots_->RecordAt(slot);
    if (record.is_free()) continue;
    const absl::MutexLock changing(&stripes_[StripeOf(record.id)].mu);
    const absl::MutexLock due(&due_mu_);
    SetCounts(slot, record.updates, WrittenAt(record));
  }
  return true;
}

void RowStore::LockToChange(size_t first, size_t end, absl::FunctionRef<bool(size_t)> wanted,
                            LockSet& locks) const {
  locks.ReaderLock(slots_mu_);
  for (size_t s = first; s < end; ++s) {
    if (wanted(s)) locks.Lock(stripes_[s].mu);
  }
}

void RowStore::LockToChange(size_t stripe, LockSet& locks) const {
  locks.ReaderLock(slots_mu_);
  locks.Lock(stripes_[stripe].mu);
}

std::vector<uint32_t> RowStore::Find(size_t stripe, std::span<const int64_t> ids) const {
  std::vector<uint32_t> found(ids.size());
  stripes_[stripe].index.FindAll(ids, found);
  return found;
}

void RowStore::Read(std::span<const uint32_t> slots, RowView view, TakeRun take) const {
  if (slots.empty()) return;
  const auto updates = [&](size_t i) {
    return view == RowView::kAverage ? slots_->RecordAt(slots[i]).updates : 0;
  };
  std::vector<const float*> from(slots.size());
  if (format_.is_narrow() && view != RowView::kStored) {
    for (size_t i = 0; i < slots.size(); ++i) from[i] = slots_->At(slots[i]);
    std::vector<float> wide(format_.Floats(view));
    // Such rows are on the host, where this only fetches them ahead.
    const size_t width = std::min(wide.size(), format_.Floats(RowView::kStored));
    return backend_.Gather(from, width, [&](size_t i, std::span<const float> /*run*/) {
      format_.Read(from[i], updates(i), view, wide.data());
      take(i, 0, wide);
    });
  }
  ForEachWidth(format_.Floats(view), [&](size_t offset, size_t width) {
    for (size_t i = 0; i < slots.size(); ++i) {
      from[i] = slots_->At(slots[i]) + format_.Offset(view, updates(i)) + offset;
    }
    backend_.Gather(from, width,
                    [&](size_t i, std::span<const float> run) { take(i, offset, run); });
  });
}

void RowStore::Read(std::span<const uint32_t> slots, RowView view, HostRows& rows) const {
  const size_t first = rows.size();
  const size_t floats = format_.Floats(view);
  for (const uint32_t slot : slots) {
    const RowRecord& record = slots_->RecordAt(slot);
    rows.Add(record.id, record.updates, WrittenAt(record));
  }
  rows.values.resize(rows.size() * floats);
  Read(slots, view, [&](size_t i, size_t offset, std::span<const float> run) {
    std::ranges::copy(run, &rows.values[(first + i) * floats + offset]);
  });
}

void RowStore::Fill(std::span<const uint32_t> slots,
                    absl::FunctionRef<void(size_t, size_t, std::span<float>)> fill) {
  if (slots.empty()) return;
  std::vector<float*> to(slots.size());
  ForEachWidth(format_.Floats(RowView::kStored), [&](size_t offset, size_t width) {
    for (size_t i = 0; i < slots.size(); ++i) to[i] = slots_->At(slots[i]) + offset;
    backend_.Scatter(to, width, [&](size_t i, std::span<float> run) { fill(i, offset, run); });
  });
}

void RowStore::Write(std::span<const uint32_t> slots, RowView view, const float* values) {
  const size_t floats = format_.Floats(view);
  if (format_.is_narrow() && view != RowView::kStored) {
    for (size_t i = 0; i < slots.size(); ++i) {
      format_.Write(values + i * floats, view, slots_->At(slots[i]));
    }
    return;
  }
  Fill(slots, [&](size_t i, size_t offset, std::span<float> run) {
    std::copy_n(values + i * floats + offset, run.size(), run.begin());
  });
}

void RowStore::NoteArrival(uint32_t slot) const {
  MarkUsed(slot);
  // Until it has the present time, since a late store may have replaced that of a step.
  std::atomic<uint32_t>& newest = slots_->GroupOf(slot).newest_write;
  for (uint32_t now = 0; newest != (now = static_cast<uint32_t>(clock_));) newest = now;
}

void RowStore::SetCounts(uint32_t slot, uint32_t updates, int64_t written_at) {
  RowRecord& record = slots_->RecordAt(slot);
  record.updates = updates;
  record.written_at = static_cast<uint32_t>(Clamped(written_at));
  NoteArrival(slot);
}

std::vector<uint32_t> RowStore::Insert(size_t stripe, std::span<const int64_t> ids) {
  std::vector<uint32_t> taken(ids.size());
  slots_->Take(taken);
  for (size_t i = 0; i < ids.size(); ++i) stripes_[stripe].index.Insert(ids[i], taken[i]);
  return taken;
}

std::vector<uint32_t> RowStore::Add(size_t stripe, std::span<const int64_t> ids) {
  std::vector<uint32_t> taken = Insert(stripe, ids);
  for (const uint32_t slot : taken) SetCounts(slot, 0, clock_);
  Fill(taken, [](size_t, size_t, std::span<float> run) { std::ranges::fill(run, 0.0F); });
  return taken;
}

void RowStore::Add(size_t stripe, const HostRows& rows, RowView view) {
  const std::vector<uint32_t> taken = Insert(stripe, rows.ids);
  for (size_t i = 0; i < taken.size(); ++i) {
    SetCounts(taken[i], rows.updates[i], rows.written_at[i]);
  }
  Write(taken, view, rows.values.data());
}

void RowStore::Remove(size_t stripe, std::span<const uint32_t> slots, bool are_spilled) {
  for (const uint32_t slot : slots) stripes_[stripe].index.Remove(slot);
  // Under the stripe's lock, so that whoever finds a row absent also finds its slot free.
  slots_->Free(slots, are_spilled);
}

void RowStore::Compact() {
  const absl::MutexLock lock(&slots_mu_);
  const int64_t kept = slots_->in_use();
  if (kept == slots_->end()) return;
  std::vector<uint32_t> holes = slots_->FreeSlots(kept);
  std::array<std::vector<uint32_t>, kStripes> moved;
  for (auto slot = static_cast<uint32_t>(kept); slot < slots_->end(); ++slot) {
    const RowRecord& record = slots_->RecordAt(slot);
    if (!record.is_free()) moved[StripeOf(record.id)].push_back(slot);
  }
  const size_t floats = format_.Floats(RowView::kStored);
  for (size_t s = 0; s < kStripes; ++s) {
    const absl::MutexLock changing(&stripes_[s].mu);
    const absl::MutexLock due(&due_mu_);
    std::vector<kernels::Backend::Move> moves;
    for (const uint32_t from : moved[s]) {
      const uint32_t to = holes.back();
      holes.pop_back();
      stripes_[s].index.Move(from, to);
      NoteArrival(to);
      if (floats > 0) moves.push_back({slots_->At(from), slots_->At(to), floats});
      for (SlotSet* set : due_) {
        if (set->Erase(from)) set->Insert(to);
      }
    }
    if (!moves.empty()) backend_.Copy(moves);
    stripes_[s].index.Shrink(kept);
  }
  slots_->ForgetFreeSlots();
}

void RowStore::ForEachRow(int64_t stride, int64_t time,
                          absl::FunctionRef<void(int64_t, int64_t)> visit) const {
  const absl::MutexLock lock(&slots_mu_);
  for (int64_t slot = 0, end = slots_->end(); slot < end; slot += stride) {
    const RowRecord& record = slots_->RecordAt(static_cast<uint32_t>(slot));
    if (!record.is_free() && WrittenAt(record) <= time) visit(record.id, WrittenAt(record));
  }
}

std::vector<int64_t> RowStore::ChooseUnused(size_t most, int64_t& passed) {
  // A longer look would keep steps waiting.
  constexpr int64_t kMostSlots = int64_t{1} << 20;
  const absl::MutexLock lock(&slots_mu_);
  const int64_t end = slots_->end();
  std::vector<int64_t> ids;
  for (int64_t left = std::min(end, kMostSlots); left > 0 && ids.size() < most; --left, ++passed) {
    if (clock_hand_ >= end) clock_hand_ = 0;
    const auto slot = static_cast<uint32_t>(clock_hand_++);
    std::atomic<uint32_t>& used = slots_->GroupOf(slot).used;
    const uint32_t bit = uint32_t{1} << slot % SlotGroup::kSlots;
    if ((used.load(std::memory_order_relaxed) & bit) != 0) {
      used.fetch_and(~bit, std::memory_order_relaxed);
    } else if (const RowRecord& record = slots_->RecordAt(slot); !record.is_free()) {
      ids.push_back(int64_t{record.id});
    }
  }
  return ids;
}

int64_t RowStore::MarkDue(SlotSet& due, std::optional<int64_t> clock, std::vector<int64_t>& ids) {
  const absl::MutexLock lock(&slots_mu_);
  const int64_t end = slots_->end();
  due = SlotSet(end, /*is_full=*/!clock);
  if (!clock) {
    for (const uint32_t slot : slots_->FreeSlots(end)) due.Erase(slot);
  }
  const auto now = static_cast<uint32_t>(clock_);
  const int64_t steps = clock_ - clock.value_or(clock_);
  for (uint32_t first = 0; steps > 0 && first < end; first += SlotGroup::kSlots) {
    if (now - slots_->GroupOf(first).newest_write.load(std::memory_order_relaxed) >= steps)
      continue;
    // A group's records lie in one slab.
    const RowRecord* records = &slots_->RecordAt(first);
    for (uint32_t i = 0; i < std::min<int64_t>(SlotGroup::kSlots, end - first); ++i) {
      if (now - records[i].written_at < steps && !records[i].is_free()) due.Insert(first + i);
    }
  }
  const StripedIds striped(ids);
  ids.clear();
  for (size_t s = 0; s < kStripes; ++s) {
    for (size_t i = 0; const uint32_t slot : Find(s, striped.IdsIn(s))) {
      if (slot != kNoSlot) due.Insert(slot);
      if (slot == kNoSlot) ids.push_back(striped.IdsIn(s)[i]);
      ++i;
    }
  }
  const absl::MutexLock listing(&due_mu_);
  due_.push_back(&due);
  return due.size();
}

void RowStore::ForgetDue(SlotSet& due) {
  const absl::MutexLock lock(&due_mu_);
  std::erase(due_, &due);
  due = SlotSet();
}

std::vector<int64_t> RowStore::FindDue(const SlotSet& due, const StripedIds& ids) const {
  std::vector<int64_t> found;
  {
    const absl::MutexLock lock(&due_mu_);
    if (due.size() == 0) return found;
  }
  for (size_t s = 0; s < kStripes; ++s) {
    if (ids.IdsIn(s).empty()) continue;
    const absl::ReaderMutexLock reading(&stripes_[s].mu);
    const std::vector<uint32_t> slots = Find(s, ids.IdsIn(s));
    const absl::MutexLock lock(&due_mu_);
    for (size_t i = 0; i < slots.size(); ++i) {
      if (due.Has(slots[i])) found.push_back(ids.IdsIn(s)[i]);
    }
  }
  return found;
}

void RowStore::TakeDue(SlotSet& due, std::span<const int64_t> ids, RowView view,
                       HostRows& rows) const {
  const StripedIds striped(ids);
  for (size_t s = 0; s < kStripes; ++s) {
    if (striped.IdsIn(s).empty()) continue;
    const absl::ReaderMutexLock reading(&stripes_[s].mu);
    std::vector<uint32_t> slots = Find(s, striped.IdsIn(s));
    const absl::MutexLock lock(&due_mu_);
    std::erase_if(slots, [&](uint32_t slot) { return !due.Erase(slot); });
    Read(slots, view, rows);
  }
}

// Whoever would change or move one of these rows needs `due_mu_` first.
void RowStore::TakeNextDue(SlotSet& due, RowView view, HostRows& rows) const {
  const absl::MutexLock lock(&due_mu_);
  std::vector<uint32_t> slots(std::min<size_t>(format_.RowsPerBatch(view), due.size()));
  for (uint32_t& slot : slots) slot = due.TakeFirst();
  Read(slots, view, rows);
}

void RowStore::RemoveDue(std::vector<uint32_t>& slots) const {
  const absl::MutexLock lock(&due_mu_);
  for (const SlotSet* set : due_) {
    std::erase_if(slots, [&](uint32_t slot) { return set->Has(slot); });
  }
}

bool RowStore::HasDue() const {
  const absl::MutexLock lock(&due_mu_);
  return std::ranges::any_of(due_, [](const SlotSet* set) { return set->size() > 0; });
}

}  // namespace paramd::server
