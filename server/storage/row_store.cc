#include "server/storage/row_store.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/storage/host_copies.h"

namespace paramd::server {

RowStore::RowStore(size_t image_floats, size_t row_floats, bool keeps_order,
                   const ShardResources& resources)
    : image_floats_(image_floats),
      backend_(resources.backend),
      slots_(std::make_shared<RowSlots>(row_floats, resources.memory)) {
  for (size_t s = 0; s < kStripes; ++s) stripes_.emplace_back(*slots_, s, keeps_order);
}

int64_t RowStore::CountAbsent(std::span<const int64_t> ids) const {
  const StripedIds striped(ids);
  int64_t count = 0;
  std::vector<uint32_t> found;
  std::vector<int64_t> absent;
  for (size_t s = 0; s < kStripes; ++s) {
    const std::span<const int64_t> wanted = striped.IdsIn(s);
    if (wanted.empty()) continue;
    found.resize(wanted.size());
    {
      const absl::ReaderMutexLock lock(&stripes_[s].mu);
      stripes_[s].index.FindAll(wanted, found);
    }
    absent.clear();
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (found[i] == kNoSlot) absent.push_back(wanted[i]);
    }
    std::sort(absent.begin(), absent.end());
    count += std::unique(absent.begin(), absent.end()) - absent.begin();
  }
  return count;
}

absl::StatusOr<RowSlots::Promise> RowStore::Reserve(std::span<const int64_t> ids,
                                                    const std::string& table) const {
  return Reserve(
      std::ssize(ids), [&] { return CountAbsent(ids); }, table);
}

absl::StatusOr<RowSlots::Promise> RowStore::Reserve(int64_t ids,
                                                    absl::FunctionRef<int64_t()> count_absent,
                                                    const std::string& table) const {
  // Before the search, or a row could go unnoticed between the two.
  RowSlots::Promise held_back = slots_->HoldBackFreed(ids);
  const int64_t count = count_absent();
  if (count == 0) return held_back;
  PARAMD_ASSIGN_OR_RETURN(RowSlots::Promise promise,
                          slots_->Reserve(count, absl::StrCat("adding ", Count(count, "row"),
                                                              " to table ", Quote(table))));
  return RowSlots::Both(std::move(held_back), std::move(promise));
}

std::vector<uint32_t> RowStore::Add(Stripe& stripe, std::span<const int64_t> ids, int64_t now) {
  std::vector<uint32_t> taken(ids.size());
  std::vector<float*> used(slots_->Take(taken));
  for (size_t i = 0; i < ids.size(); ++i) stripe.index.Insert(ids[i], taken[i], now);
  if (used.empty()) return taken;
  ForEachWidth(image_floats_, [&](size_t offset, size_t width) {
    for (size_t i = 0; i < used.size(); ++i) used[i] = slots_->At(taken[i]) + offset;
    backend_.Scatter(used, width, [](size_t /*row*/, std::span<float> image) {
      std::fill(image.begin(), image.end(), 0.0F);
    });
  });
  return taken;
}

void RowStore::Remove(std::span<const int64_t> ids) {
  const StripedIds striped(ids);
  std::vector<uint32_t> freed;
  for (size_t s = 0; s < kStripes; ++s) {
    if (striped.IdsIn(s).empty()) continue;
    const absl::MutexLock lock(&stripes_[s].mu);
    freed.clear();
    for (const int64_t id : striped.IdsIn(s)) {
      const uint32_t slot = stripes_[s].index.Find(id);
      if (slot != kNoSlot) stripes_[s].index.Remove(freed.emplace_back(slot));
    }
    // Under the lock, so that whoever finds a row absent also finds its slot free.
    slots_->Free(freed);
  }
}

std::vector<int64_t> RowStore::NextToEvict(int64_t idle_since, int64_t most) {
  constexpr size_t kEnoughIds = size_t{1} << 14;
  int64_t oldest = std::numeric_limits<int64_t>::max();
  for (const Stripe& stripe : stripes_) {
    oldest = std::min(oldest, stripe.index.OldestWrite().value_or(oldest));
  }
  const int64_t excess = oldest <= idle_since ? size() : size() - most;
  std::vector<int64_t> ids;
  for (Stripe& stripe : stripes_) {
    if (std::ssize(ids) >= excess || ids.size() >= kEnoughIds) break;
    if (stripe.index.OldestWrite() != oldest) continue;
    const std::vector<int64_t> more = stripe.index.OldestIds(excess - std::ssize(ids));
    ids.insert(ids.end(), more.begin(), more.end());
  }
  return ids;
}

RowStore::Entry RowStore::EntryAt(uint32_t slot) const {
  const RowRecord& record = slots_->RecordAt(slot);
  return {record.id, record.written_at, slot, record.updates};
}

std::vector<RowStore::Entry> RowStore::List(size_t stripe) const {
  std::vector<Entry> entries;
  {
    const absl::ReaderMutexLock lock(&stripes_[stripe].mu);
    const std::vector<uint32_t> slots = stripes_[stripe].index.Slots();
    entries.reserve(slots.size());
    for (const uint32_t slot : slots) entries.push_back(EntryAt(slot));
  }
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return a.slot < b.slot; });
  return entries;
}

std::vector<RowStore::Entry> RowStore::Find(std::span<const int64_t> ids) const {
  const StripedIds striped(ids);
  std::vector<Entry> entries;
  std::vector<uint32_t> found;
  for (size_t s = 0; s < kStripes; ++s) {
    found.resize(striped.IdsIn(s).size());
    if (found.empty()) continue;
    const absl::ReaderMutexLock lock(&stripes_[s].mu);
    stripes_[s].index.FindAll(striped.IdsIn(s), found);
    for (const uint32_t slot : found) {
      if (slot != kNoSlot) entries.push_back(EntryAt(slot));
    }
  }
  return entries;
}

void RowStore::Save(std::span<const Entry> rows, float* images) const {
  std::vector<const float*> from(rows.size());
  ForEachWidth(image_floats_, [&](size_t offset, size_t width) {
    for (size_t i = 0; i < rows.size(); ++i) from[i] = slots_->At(rows[i].slot) + offset;
    backend_.Gather(from, width, [&](size_t i, std::span<const float> row) {
      std::copy(row.begin(), row.end(), images + i * image_floats_ + offset);
    });
  });
}

absl::Status RowStore::Load(std::span<const Entry> rows, const float* images,
                            const std::string& table) {
  std::vector<int64_t> ids;
  for (const Entry& row : rows) ids.push_back(row.id);
  PARAMD_ASSIGN_OR_RETURN(const RowSlots::Promise promise, Reserve(ids, table));
  std::vector<uint32_t> slots;
  for (const Entry& row : rows) {
    Stripe& stripe = stripes_[StripeOf(row.id)];
    const absl::MutexLock lock(&stripe.mu);
    uint32_t& slot = slots.emplace_back(stripe.index.Find(row.id));
    if (slot == kNoSlot) {
      slots_->Take({&slot, 1});
      stripe.index.Insert(row.id, slot, row.written_at);
    }
    slots_->RecordAt(slot).updates = row.updates;
  }
  WriteImages(slots, images);
  return absl::OkStatus();
}

void RowStore::WriteImages(std::span<const uint32_t> slots, const float* images) {
  std::vector<float*> to(slots.size());
  ForEachWidth(image_floats_, [&](size_t offset, size_t width) {
    for (size_t i = 0; i < slots.size(); ++i) to[i] = slots_->At(slots[i]) + offset;
    backend_.Scatter(to, width, [&](size_t i, std::span<float> row) {
      std::copy_n(images + i * image_floats_ + offset, width, row.begin());
    });
  });
}

void RowStore::FinishLoading() {
  for (Stripe& stripe : stripes_) stripe.index.RestoreOrder();
}

}  // namespace paramd::server
