#include "server/storage/tiered_rows.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/storage/row_budget.h"

namespace paramd::server {
namespace {

// Moving a row takes about as long as updating so many floats.
constexpr size_t kFloatsPerMove = 1024;
// Rows are compacted once this fraction of the slots is free, which is about a slab.
constexpr int64_t kCompactionShare = 16;
// The queue takes this fraction of the rows in memory at each search.
constexpr int64_t kQueueShare = 64;
constexpr int64_t kLeastQueued = 256;
constexpr int64_t kEvictionBatch = int64_t{1} << 14;
constexpr int64_t kBatchesPerSpill = 8;

// A row that about `older` others come before, judged by a sample. Most rows are then passed over
// by their time alone.
std::optional<RowAge> GuessLastOfOldest(const RowStore& rows, size_t older) {
  constexpr size_t kOlderInSample = 128;
  const size_t stride = older / kOlderInSample | 1;
  std::vector<RowAge> sample;
  rows.ForEachRow(static_cast<int64_t>(stride), rows.clock(), [&](int64_t id, int64_t written_at) {
    sample.push_back({written_at, id});
  });
  if (sample.size() <= older / stride) return std::nullopt;
  const auto last = sample.begin() + static_cast<ptrdiff_t>(older / stride);
  std::nth_element(sample.begin(), last, sample.end());
  return *last;
}

}  // namespace

std::shared_ptr<TieredRows> TieredRows::Create(Options options, const ShardResources& resources) {
  std::shared_ptr<TieredRows> rows(new TieredRows(std::move(options), resources));
  resources.row_budget.Add(rows);
  return rows;
}

TieredRows::TieredRows(Options options, const ShardResources& resources)
    : options_(std::move(options)),
      resources_(resources),
      hot_(options_.format, resources),
      journal_(resources),
      most_slots_(hot_.slots().RoundDown(std::min(
          options_.cache_bytes.value_or(kMaxStep) / hot_.slots().row_bytes(), kMaxRowsPerShard))) {}

absl::Status TieredRows::AsDiskError(const absl::Status& status) const {
  if (status.ok()) return status;
  if (absl::IsDataLoss(status)) resources_.row_budget.NoteDamage();
  return Within("table " + Quote(options_.name) + " cannot use its disk",
                WithCode(status, absl::StatusCode::kUnavailable));
}

absl::Status TieredRows::disk_fault() const {
  if (!has_spilled()) return absl::OkStatus();
  const absl::Status fault = cold_->store().fault();
  return fault.ok() ? fault
                    : Within("table " + Quote(options_.name) + " cannot use its disk", fault);
}

absl::Status TieredRows::OpenCold() {
  const absl::MutexLock lock(&moves_mu_);
  if (has_spilled()) return absl::OkStatus();
  RowBudget& budget = resources_.row_budget;
  absl::StatusOr<std::shared_ptr<KeyValueStore>> disk = budget.OpenDisk();
  if (!disk.ok())
    return absl::IsResourceExhausted(disk.status()) ? disk.status() : AsDiskError(disk.status());
  cold_ = std::make_unique<ColdRows>(*std::move(disk), budget.NewTableNumber(), options_.format,
                                     options_.evicts);
  has_spilled_ = true;
  return absl::OkStatus();
}

absl::Status TieredRows::ForEachStripe(
    const StripedIds& ids,
    absl::FunctionRef<absl::Status(size_t, std::span<const int64_t>)> work) const {
  std::array<absl::Status, kStripes> statuses;
  const size_t floats = has_spilled() ? ids.size() * kFloatsPerMove : 0;
  resources_.threads.ParallelFor(kStripes, floats, [&](size_t s) {
    if (ids.IdsIn(s).empty()) return;
    const absl::ReaderMutexLock sharing(&moves_mu_);
    const absl::MutexLock moving(&stripe_moves_mu_[s]);
    statuses[s] = work(s, ids.IdsIn(s));
  });
  for (const absl::Status& status : statuses) {
    if (!status.ok()) return AsDiskError(status);
  }
  return absl::OkStatus();
}

std::vector<uint32_t> TieredRows::FindHot(size_t stripe, std::span<const int64_t> ids,
                                          std::vector<int64_t>& missing) const {
  std::vector<uint32_t> slots = hot_.Find(stripe, ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (slots[i] == kNoSlot) missing.push_back(ids[i]);
  }
  std::erase(slots, kNoSlot);
  return slots;
}

absl::StatusOr<HostRows> TieredRows::GetCold(std::span<const int64_t> ids) const {
  if (ids.empty() || !has_spilled()) return HostRows();
  PARAMD_ASSIGN_OR_RETURN(HostRows rows, cold_->Get(cold_->store().present(), ids));
  disk_reads_ += std::ssize(rows.ids);
  return rows;
}

TieredRows::Promise TieredRows::Pin(const std::shared_ptr<const StripedIds>& ids, bool are_pinned) {
  if (!resources_.row_budget.has_disk()) return nullptr;
  absl::ReleasableMutexLock lock(&pins_mu_);
  const auto place = pins_.insert(pins_.end(), ids);
  lock.Release();
  Promise pin(this, [self = shared_from_this(), place](const void* /*rows*/) {
    const absl::MutexLock unpinning(&self->pins_mu_);
    self->pins_.erase(place);
  });
  // A spill that has not seen the pin must be over before anyone looks for the rows.
  for (size_t s = 0; s < kStripes && has_spilled() && !are_pinned; ++s) {
    if (!ids->IdsIn(s).empty()) const absl::MutexLock moving(&stripe_moves_mu_[s]);
  }
  return pin;
}

std::vector<int64_t> TieredRows::FindMissing(const StripedIds& ids) const {
  std::vector<int64_t> missing;
  for (size_t s = 0; s < kStripes; ++s) {
    if (ids.IdsIn(s).empty()) continue;
    const auto first = std::ssize(missing);
    {
      const absl::ReaderMutexLock lock(&hot_.stripe(s).mu);
      FindHot(s, ids.IdsIn(s), missing);
    }
    std::sort(missing.begin() + first, missing.end());
    missing.erase(std::unique(missing.begin() + first, missing.end()), missing.end());
  }
  return missing;
}

absl::StatusOr<TieredRows::Promise> TieredRows::Reserve(int64_t rows, const std::string& doing) {
  RowBudget& budget = resources_.row_budget;
  const absl::Status made = budget.MakeRoom(*this, rows, /*spills_own=*/true).status();
  // Without memory for the disk there may still be some for the rows.
  if (!absl::IsResourceExhausted(made)) PARAMD_RETURN_IF_ERROR(made);
  absl::StatusOr<Promise> promise = hot_.slots().Reserve(rows, doing);
  if (!absl::IsResourceExhausted(promise.status()) || !budget.IsHeldUp()) return promise;
  return absl::UnavailableError(doing + " waits for a checkpoint, before rows can go to disk");
}

absl::Status TieredRows::Fetch(std::vector<int64_t>& ids) {
  // Even with no row on disk, one may be on its way from there.
  if (ids.empty() || !has_spilled()) return absl::OkStatus();
  std::array<std::vector<int64_t>, kStripes> absent;
  PARAMD_RETURN_IF_ERROR(ForEachStripe(StripedIds(ids), [&](size_t s,
                                                            std::span<const int64_t> wanted) {
    {
      const absl::ReaderMutexLock lock(&hot_.stripe(s).mu);
      FindHot(s, wanted, absent[s]);
    }
    PARAMD_ASSIGN_OR_RETURN(const HostRows rows, GetCold(absent[s]));
    if (rows.size() == 0) return absl::OkStatus();
    PARAMD_RETURN_IF_ERROR(cold_->Erase(rows));
    LockSet locks;
    hot_.LockToChange(s, locks);
    hot_.Add(s, rows, RowView::kStored);
    std::erase_if(absent[s], [&](int64_t id) { return hot_.stripe(s).index.Find(id) != kNoSlot; });
    return absl::OkStatus();
  }));
  ids.clear();
  for (const std::vector<int64_t>& some : absent) ids.insert(ids.end(), some.begin(), some.end());
  return absl::OkStatus();
}

absl::Status TieredRows::Read(std::span<const int64_t> ids, RowView view, bool keeps,
                              TakeRow take) {
  const auto striped = std::make_shared<const StripedIds>(ids);
  const Promise pin = keeps ? Pin(striped) : nullptr;
  bool are_hot = false;
  if (keeps) {
    std::vector<int64_t> missing = FindMissing(*striped);
    // A read answers on a full disk too, so this may fail.
    const absl::StatusOr<Promise> room = Reserve(std::ssize(missing), "");
    are_hot = room.ok() && Fetch(missing).ok();
  }
  const RowFormat& format = options_.format;
  return ForEachStripe(*striped, [&](size_t s, std::span<const int64_t> wanted) {
    HostRows rows;
    std::vector<int64_t> missing;
    absl::flat_hash_map<int64_t, const float*> found;
    const auto note = [&](const HostRows& some) {
      for (size_t i = 0; i < some.size(); ++i) found[some.ids[i]] = &some.values[i * format.dim()];
    };
    {
      const absl::ReaderMutexLock lock(&hot_.stripe(s).mu);
      hot_.Read(FindHot(s, wanted, missing), view, rows);
    }
    if (are_hot) missing.clear();
    PARAMD_ASSIGN_OR_RETURN(HostRows cold, GetCold(missing));
    format.Convert(cold, view);
    note(rows);
    note(cold);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const auto row = found.find(wanted[i]);
      if (row != found.end()) take(striped->PositionsIn(s)[i], {row->second, format.dim()});
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<TieredRows::Scanned> TieredRows::Scan(uint64_t first, size_t most) const {
  Scanned scanned{.next = first};
  do {
    const size_t s = StripeOfKey(scanned.next);
    const size_t room = most - scanned.ids.size();
    const absl::ReaderMutexLock sharing(&moves_mu_);
    const absl::MutexLock moving(&stripe_moves_mu_[s]);
    std::vector<int64_t> ids;
    uint64_t last = 0;
    {
      const absl::ReaderMutexLock lock(&hot_.stripe(s).mu);
      last = hot_.stripe(s).index.Scan(scanned.next, room, ids);
    }
    if (cold_size() > 0) {
      const auto cold = cold_->Scan(cold_->store().present(), scanned.next, last, room);
      PARAMD_RETURN_IF_ERROR(AsDiskError(cold.status()));
      if (cold->size() == room) last = ScanKey(cold->ids.back());
      std::erase_if(ids, [&](int64_t id) { return ScanKey(id) > last; });
      ids.insert(ids.end(), cold->ids.begin(), cold->ids.end());
    }
    if (ids.size() > room) {
      std::ranges::nth_element(ids, ids.begin() + static_cast<ptrdiff_t>(room - 1), {}, ScanKey);
      ids.resize(room);
      last = ScanKey(ids.back());
    }
    scanned.ids.insert(scanned.ids.end(), ids.begin(), ids.end());
    scanned.next = last + 1;
  } while (scanned.next != 0 && scanned.ids.size() < most - most / 8);
  return scanned;
}

std::vector<uint32_t> TieredRows::Add(size_t stripe, std::span<const int64_t> ids) {
  if (ids.empty()) return {};
  size_ += std::ssize(ids);
  return hot_.Add(stripe, ids);
}

void TieredRows::Remove(size_t stripe, std::span<const uint32_t> slots, int64_t position) {
  if (slots.empty()) return;
  std::vector<int64_t> ids(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) ids[i] = hot_.slots().RecordAt(slots[i]).id;
  hot_.Remove(stripe, slots, /*are_spilled=*/false);
  journal_.Add(position, ids, size_ -= std::ssize(ids));
}

void TieredRows::Remove(const StripedIds& ids, int64_t position) {
  for (size_t s = 0; s < kStripes; ++s) {
    if (ids.IdsIn(s).empty()) continue;
    LockSet locks;
    hot_.LockToChange(s, locks);
    std::vector<int64_t> missing;
    std::vector<uint32_t> slots = FindHot(s, ids.IdsIn(s), missing);
    std::ranges::sort(slots);
    slots.erase(std::unique(slots.begin(), slots.end()), slots.end());
    Remove(s, slots, position);
  }
}

absl::Status TieredRows::RemoveAnywhere(const StripedIds& ids, int64_t position) {
  return ForEachStripe(ids, [&](size_t s, std::span<const int64_t> wanted) {
    std::vector<int64_t> missing;
    {
      LockSet locks;
      hot_.LockToChange(s, locks);
      Remove(s, FindHot(s, wanted, missing), position);
    }
    PARAMD_ASSIGN_OR_RETURN(const HostRows cold, GetCold(missing));
    if (cold.size() == 0) return absl::OkStatus();
    PARAMD_RETURN_IF_ERROR(cold_->Erase(cold));
    journal_.Add(position, cold.ids, size_ -= std::ssize(cold.ids));
    return absl::OkStatus();
  });
}

void TieredRows::NoteWritten(std::span<const RowAge> rows, int64_t position) {
  std::vector<int64_t> ids(rows.size());
  std::ranges::transform(rows, ids.begin(), &RowAge::id);
  journal_.Add(position, ids, size_);
  if (!options_.evicts) return;
  for (const RowAge& row : rows) oldest_.Note({hot_.Clamped(row.written_at), row.id});
}

void TieredRows::Tick() {
  if (hot_.Tick()) oldest_.Clear();
}

void TieredRows::Trim() {
  const RowSlots& slots = hot_.slots();
  if (slots.end() - slots.in_use() <= slots.end() / kCompactionShare) return;
  if (slots.RoundUp(slots.in_use()) < slots.capacity()) hot_.Compact();
}

absl::Status TieredRows::FindOldest(int64_t excess) {
  const size_t most = std::max({hot_.slots().in_use() / kQueueShare, kLeastQueued,
                                has_spilled() ? kEvictionBatch : std::min(excess, kEvictionBatch)});
  const absl::MutexLock lock(&moves_mu_);
  const std::optional<RowAge> last = GuessLastOfOldest(hot_, most);
  oldest_.BeginSearch(most, last);
  if (has_spilled()) {
    if (const absl::Status status = cold_->OfferOldest(most, oldest_); !status.ok()) {
      oldest_.Clear();
      return AsDiskError(status);
    }
  }
  hot_.ForEachRow(/*stride=*/1, last ? last->written_at : hot_.clock(),
                  [&](int64_t id, int64_t written_at) {
                    oldest_.Offer({written_at, id});
                  });
  oldest_.EndSearch();
  if (!oldest_.empty()) return absl::OkStatus();
  return absl::InternalError("table " + Quote(options_.name) + " has fewer rows than it counts");
}

absl::StatusOr<std::vector<int64_t>> TieredRows::KeepCurrent(
    const std::vector<RowAge>& rows) const {
  std::vector<int64_t> ids(rows.size());
  std::ranges::transform(rows, ids.begin(), &RowAge::id);
  const StripedIds striped(ids);
  std::vector<char> is_current(rows.size());
  PARAMD_RETURN_IF_ERROR(ForEachStripe(striped, [&](size_t s, std::span<const int64_t> wanted) {
    absl::flat_hash_map<int64_t, int64_t> times;
    std::vector<int64_t> missing;
    {
      const absl::ReaderMutexLock lock(&hot_.stripe(s).mu);
      for (const uint32_t slot : FindHot(s, wanted, missing)) {
        const RowRecord& record = hot_.slots().RecordAt(slot);
        times[int64_t{record.id}] = hot_.WrittenAt(record);
      }
    }
    PARAMD_ASSIGN_OR_RETURN(const HostRows cold, GetCold(missing));
    for (size_t i = 0; i < cold.size(); ++i) times[cold.ids[i]] = hot_.Clamped(cold.written_at[i]);
    for (const uint32_t place : striped.PositionsIn(s)) {
      const auto time = times.find(rows[place].id);
      if (time == times.end() || time->second != hot_.Clamped(rows[place].written_at)) continue;
      is_current[place] = 1;
      times.erase(time);
    }
    return absl::OkStatus();
  }));
  ids.clear();
  for (size_t i = 0; i < rows.size(); ++i) {
    if (is_current[i] != 0) ids.push_back(rows[i].id);
  }
  return ids;
}

absl::StatusOr<std::vector<int64_t>> TieredRows::NextToEvict(int64_t idle_since, int64_t most) {
  while (size_ > 0) {
    const int64_t excess = size_ - most;
    const std::optional<RowAge>& floor = oldest_.floor();
    if (excess <= 0 && (idle_since == std::numeric_limits<int64_t>::min() ||
                        (floor && floor->written_at > idle_since))) {
      break;
    }
    if (oldest_.empty()) PARAMD_RETURN_IF_ERROR(FindOldest(excess));
    std::vector<RowAge> rows;
    while (!oldest_.empty() && std::ssize(rows) < kEvictionBatch &&
           (oldest_.front().written_at <= idle_since || std::ssize(rows) < excess)) {
      rows.push_back(oldest_.Pop());
    }
    if (rows.empty()) break;
    absl::StatusOr<std::vector<int64_t>> ids = KeepCurrent(rows);
    if (!ids.ok()) {
      for (const RowAge& row : rows) oldest_.Note(row);
    }
    if (!ids.ok() || !ids->empty()) return ids;
  }
  return std::vector<int64_t>();
}

absl::Status TieredRows::Load(HostRows rows) {
  // Only a file that no server wrote has an id twice, but the index must never.
  absl::flat_hash_set<int64_t> missing;
  for (const int64_t id : FindMissing(StripedIds(rows.ids))) missing.insert(id);
  rows.Filter([&](size_t i) { return missing.erase(rows.ids[i]) > 0; });
  for (int64_t& written_at : rows.written_at) written_at = hot_.Clamped(written_at);
  const RowFormat& format = options_.format;
  const size_t floats = format.Floats(RowView::kImage);
  const int64_t count = std::ssize(rows.ids);
  size_ += count;

  // A file has its hot rows first, and the rest need not pass through memory.
  const absl::StatusOr<bool> fits =
      resources_.row_budget.MakeRoom(*this, count, /*spills_own=*/false);
  const absl::Status disk = fits.ok() && !*fits ? OpenCold() : fits.status();
  if (!absl::IsResourceExhausted(disk)) PARAMD_RETURN_IF_ERROR(disk);
  if (disk.ok() && !*fits) {
    if (format.is_narrow()) {
      const size_t narrow = format.Floats(RowView::kStored);
      std::vector<float> stored(rows.size() * narrow);
      for (size_t i = 0; i < rows.size(); ++i) {
        format.Write(&rows.values[i * floats], RowView::kImage, &stored[i * narrow]);
      }
      rows.values = std::move(stored);
    }
    return AsDiskError(cold_->Put(rows, /*are_listed=*/false));
  }

  PARAMD_ASSIGN_OR_RETURN(const Promise promise,
                          hot_.slots().Reserve(count, "adding " + Count(count, "row") +
                                                          " to table " + Quote(options_.name)));
  const StripedIds striped(rows.ids);
  for (size_t s = 0; s < kStripes; ++s) {
    HostRows some;
    for (const uint32_t i : striped.PositionsIn(s)) {
      some.Add(rows.ids[i], rows.updates[i], rows.written_at[i]);
      const auto image = std::span(rows.values).subspan(i * floats, floats);
      some.values.insert(some.values.end(), image.begin(), image.end());
    }
    if (some.size() == 0) continue;
    LockSet locks;
    hot_.LockToChange(s, locks);
    hot_.Add(s, some, RowView::kImage);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> TieredRows::SpillStripe(size_t stripe, std::span<const int64_t> ids) {
  absl::flat_hash_set<int64_t> unpinned(ids.begin(), ids.end());
  {
    const absl::MutexLock lock(&pins_mu_);
    for (const std::shared_ptr<const StripedIds>& pinned : pins_) {
      for (const int64_t id : pinned->IdsIn(stripe)) unpinned.erase(id);
    }
  }
  std::vector<int64_t> chosen;
  std::ranges::copy_if(ids, std::back_inserter(chosen),
                       [&](int64_t id) { return unpinned.contains(id); });
  HostRows rows;
  std::vector<int64_t> gone;
  {
    const absl::ReaderMutexLock lock(&hot_.stripe(stripe).mu);
    std::vector<uint32_t> slots = FindHot(stripe, chosen, gone);
    hot_.RemoveDue(slots);
    hot_.Read(slots, RowView::kStored, rows);
  }
  if (rows.size() == 0) return 0;
  PARAMD_RETURN_IF_ERROR(cold_->Put(rows, /*are_listed=*/journal_.has_started()));
  LockSet locks;
  hot_.LockToChange(stripe, locks);
  hot_.Remove(stripe, hot_.Find(stripe, rows.ids), /*are_spilled=*/true);
  return std::ssize(rows.ids);
}

absl::Status TieredRows::SpillDownTo(int64_t slots, int64_t more) {
  const RowSlots& own = hot_.slots();
  const auto most =
      kBatchesPerSpill * static_cast<int64_t>(options_.format.RowsPerBatch(RowView::kStored));
  // A few more than it must, since each round goes through all pinned ids.
  const int64_t least = std::min(most, slots / 256 + 1);
  // The first time round may only find that all rows have been used.
  for (int64_t passed = 0, wanted = 0; passed < 2 * own.end() + 1 && own.in_use() > 0;) {
    const int64_t excess = own.committed() + more - slots;
    if (excess <= 0) break;
    if (!has_spilled()) PARAMD_RETURN_IF_ERROR(OpenCold());
    wanted = std::min(most, std::max({excess, least, 2 * wanted}));
    const StripedIds ids(hot_.ChooseUnused(wanted, passed));
    std::atomic<int64_t> spilled = 0;
    PARAMD_RETURN_IF_ERROR(ForEachStripe(ids, [&](size_t s, std::span<const int64_t> chosen) {
      PARAMD_ASSIGN_OR_RETURN(const int64_t count, SpillStripe(s, chosen));
      spilled += count;
      return absl::OkStatus();
    }));
    if (2 * spilled > wanted) wanted = 0;
  }
  if (own.end() > slots && own.RoundUp(own.committed() + more) < own.capacity()) hot_.Compact();
  return has_spilled() ? AsDiskError(cold_->TrimLists()) : absl::OkStatus();
}

}  // namespace paramd::server
