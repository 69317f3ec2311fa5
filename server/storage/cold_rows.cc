#include "server/storage/cold_rows.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"

namespace paramd::server {
namespace {

// What a row's value has before its floats. It never leaves this machine.
struct ColdHeader {
  int64_t id;
  int64_t written_at;
  uint32_t updates;
  uint32_t batch;
};

constexpr size_t kRowKeyBytes = KeyValueStore::kPrefixBytes + 1 + 8;
constexpr size_t kAgeKeyBytes = KeyValueStore::kPrefixBytes + 1 + 8 + 1 + 8;
constexpr uint64_t kSignOfInteger = uint64_t{1} << 63;
constexpr int64_t kListedForAnyTable = 1 << 16;

// Big-endian, so that the order of the bytes is that of the numbers.
void AppendOrdered(uint64_t number, size_t bytes, std::string& to) {
  const uint64_t swapped = __builtin_bswap64(number);
  to.append(reinterpret_cast<const char*>(&swapped) + sizeof(swapped) - bytes, bytes);
}

template <class Item>
Item ItemAt(std::string_view bytes, size_t offset) {
  Item item;
  std::memcpy(&item, bytes.data() + offset, sizeof(item));
  return item;
}

void AppendSigned(int64_t number, std::string& to) {
  AppendOrdered(static_cast<uint64_t>(number) ^ kSignOfInteger, 8, to);
}

int64_t SignedAt(std::string_view key, size_t offset) {
  return static_cast<int64_t>(__builtin_bswap64(ItemAt<uint64_t>(key, offset)) ^ kSignOfInteger);
}

std::string PrefixOf(uint32_t number) {
  std::string prefix;
  AppendOrdered(number, KeyValueStore::kPrefixBytes, prefix);
  return prefix;
}

std::string_view Nth(std::string_view items, size_t bytes, size_t index) {
  return items.substr(index * bytes, bytes);
}

// The ScanKey and place of each id. A store takes keys fastest in their order.
std::vector<std::pair<uint64_t, size_t>> InKeyOrder(std::span<const int64_t> ids) {
  std::vector<std::pair<uint64_t, size_t>> keys(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) keys[i] = {ScanKey(ids[i]), i};
  std::ranges::sort(keys);
  return keys;
}

}  // namespace

ColdRows::ColdRows(std::shared_ptr<KeyValueStore> store, uint32_t number, const RowFormat& format,
                   bool keeps_ages)
    : store_(std::move(store)),
      prefix_(PrefixOf(number)),
      floats_(format.Floats(RowView::kStored)),
      keeps_ages_(keeps_ages) {}

ColdRows::Summary ColdRows::summary() const {
  const absl::MutexLock lock(&mu_);
  return summary_;
}

void ColdRows::AppendRowKey(uint64_t scan_key, std::string& to) const {
  AppendOrdered(scan_key, 8, to.append(prefix_).append("r"));
}

void ColdRows::AppendAgeKey(RowAge row, std::string& to) const {
  AppendSigned(row.written_at, to.append(prefix_).append("a"));
  AppendOrdered(StripeOf(row.id), 1, to);
  AppendSigned(row.id, to);
}

std::string ColdRows::ListKey(int64_t newest_write, uint32_t batch) const {
  std::string key = prefix_ + "l";
  AppendSigned(newest_write, key);
  AppendOrdered(batch, 4, key);
  return key;
}

absl::Status ColdRows::Put(const HostRows& rows, bool are_listed) {
  if (rows.size() == 0) return absl::OkStatus();
  const uint32_t batch = ++last_batch_;
  const int64_t newest = std::ranges::max(rows.written_at);
  const int64_t listed_after = are_listed ? summary().listed_after : newest;
  const size_t value_bytes = sizeof(ColdHeader) + floats_ * sizeof(float);
  std::string keys;
  std::string values;
  std::string ages;
  std::vector<RowAge> list;
  values.reserve(rows.size() * value_bytes);
  for (const auto& [key, i] : InKeyOrder(rows.ids)) {
    const ColdHeader header{rows.ids[i], rows.written_at[i], rows.updates[i], batch};
    AppendRowKey(key, keys);
    values.append(reinterpret_cast<const char*>(&header), sizeof(header));
    values.append(reinterpret_cast<const char*>(rows.values.data() + i * floats_),
                  floats_ * sizeof(float));
    if (keeps_ages_) AppendAgeKey({header.written_at, header.id}, ages);
    if (header.written_at > listed_after) list.push_back({header.written_at, header.id});
  }

  std::vector<KeyValueStore::Change> changes;
  for (size_t i = 0; i < rows.size(); ++i) {
    changes.push_back({Nth(keys, kRowKeyBytes, i), Nth(values, value_bytes, i)});
  }
  for (size_t i = 0; keeps_ages_ && i < rows.size(); ++i) {
    changes.push_back({Nth(ages, kAgeKeyBytes, i), ""});
  }
  const std::string list_key = ListKey(newest, batch);
  if (!list.empty()) {
    changes.push_back({list_key, std::string_view(reinterpret_cast<const char*>(list.data()),
                                                  list.size() * sizeof(RowAge))});
  }
  PARAMD_RETURN_IF_ERROR(store_->Write(changes));

  const absl::MutexLock lock(&mu_);
  summary_.size += std::ssize(rows.ids);
  summary_.newest_write = std::max(summary_.newest_write, newest);
  summary_.listed_after = std::max(summary_.listed_after, listed_after);
  listed_ += std::ssize(list);
  if (!list.empty()) first_list_ = std::min(first_list_, newest);
  return absl::OkStatus();
}

absl::Status ColdRows::Erase(const HostRows& rows) {
  if (rows.size() == 0) return absl::OkStatus();
  std::string keys;
  std::string ages;
  for (size_t i = 0; i < rows.size(); ++i) {
    AppendRowKey(ScanKey(rows.ids[i]), keys);
    if (keeps_ages_) AppendAgeKey({rows.written_at[i], rows.ids[i]}, ages);
  }
  std::vector<KeyValueStore::Change> changes;
  for (size_t i = 0; i < rows.size(); ++i) changes.push_back({Nth(keys, kRowKeyBytes, i)});
  for (size_t i = 0; keeps_ages_ && i < rows.size(); ++i) {
    changes.push_back({Nth(ages, kAgeKeyBytes, i)});
  }
  PARAMD_RETURN_IF_ERROR(store_->Write(changes));
  const absl::MutexLock lock(&mu_);
  summary_.size -= std::ssize(rows.ids);
  return absl::OkStatus();
}

absl::Status ColdRows::TrimLists() {
  constexpr size_t kMostLists = 1024;
  int64_t excess = 0;
  int64_t newest = 0;
  {
    const absl::MutexLock lock(&mu_);
    excess = listed_ - 2 * summary_.size - kListedForAnyTable;
    newest = first_list_;
  }
  if (excess <= kListedForAnyTable / 4) return absl::OkStatus();
  std::vector<std::string> keys;
  int64_t dropped = 0;
  PARAMD_RETURN_IF_ERROR(store_->present().Scan(
      ListKey(newest, 0), prefix_ + "m", [&](std::string_view key, std::string_view list) {
        keys.emplace_back(key);
        newest = SignedAt(key, prefix_.size() + 1);
        dropped += static_cast<int64_t>(list.size() / sizeof(RowAge));
        return dropped < excess && keys.size() < kMostLists;
      }));
  std::vector<KeyValueStore::Change> changes(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) changes[i].key = keys[i];
  {
    // First, so that no view lacks a list that its summary counts on.
    const absl::MutexLock lock(&mu_);
    summary_.listed_after = std::max(summary_.listed_after, newest);
  }
  PARAMD_RETURN_IF_ERROR(store_->Write(changes));
  const absl::MutexLock lock(&mu_);
  listed_ -= dropped;
  first_list_ = newest;
  return absl::OkStatus();
}

void ColdRows::AddRow(std::string_view value, HostRows& rows) const {
  const auto header = ItemAt<ColdHeader>(value, 0);
  rows.Add(header.id, header.updates, header.written_at);
  if (floats_ == 0) return;
  rows.values.resize(rows.size() * floats_);
  std::memcpy(&rows.values[rows.values.size() - floats_], value.data() + sizeof(header),
              floats_ * sizeof(float));
}

absl::StatusOr<HostRows> ColdRows::Get(const View& view, std::span<const int64_t> ids,
                                       std::vector<uint32_t>* batches) const {
  std::string joined;
  for (std::optional<uint64_t> before; const auto& [key, place] : InKeyOrder(ids)) {
    if (std::exchange(before, key) != key) AppendRowKey(key, joined);
  }
  std::vector<std::string_view> keys(joined.size() / kRowKeyBytes);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = Nth(joined, kRowKeyBytes, i);
  HostRows rows;
  if (keys.empty()) return rows;
  PARAMD_RETURN_IF_ERROR(view.Get(keys, [&](size_t /*place*/, std::string_view value) {
    AddRow(value, rows);
    if (batches != nullptr) batches->push_back(ItemAt<ColdHeader>(value, 0).batch);
  }));
  return rows;
}

absl::StatusOr<HostRows> ColdRows::Get(const View& view, std::span<const int64_t> ids) const {
  return Get(view, ids, nullptr);
}

absl::StatusOr<HostRows> ColdRows::Get(const View& view, std::vector<Listed> listed) const {
  std::sort(listed.begin(), listed.end());
  std::vector<int64_t> ids(listed.size());
  std::ranges::transform(listed, ids.begin(), &Listed::id);
  std::vector<uint32_t> batches;
  PARAMD_ASSIGN_OR_RETURN(HostRows rows, Get(view, ids, &batches));
  rows.Filter([&](size_t i) {
    return std::binary_search(listed.begin(), listed.end(), Listed{rows.ids[i], batches[i]});
  });
  return rows;
}

absl::StatusOr<HostRows> ColdRows::Scan(const View& view, uint64_t first, uint64_t last,
                                        size_t most) const {
  std::string from;
  std::string end;
  AppendRowKey(first, from);
  AppendRowKey(last, end);
  end.push_back('\0');
  HostRows rows;
  PARAMD_RETURN_IF_ERROR(view.Scan(from, end, [&](std::string_view, std::string_view value) {
    AddRow(value, rows);
    return rows.size() < most;
  }));
  return rows;
}

absl::Status ColdRows::OfferOldest(size_t most, EvictionQueue& queue) const {
  // From the floor on, since passing the keys that have been removed takes as long as reading them.
  std::string first;
  if (queue.floor()) AppendAgeKey(*queue.floor(), first);
  if (!queue.floor()) first = prefix_ + "a";
  return store_->present().Scan(first, prefix_ + "b", [&](std::string_view key, std::string_view) {
    queue.Offer({SignedAt(key, prefix_.size() + 1), SignedAt(key, kAgeKeyBytes - 8)});
    return --most > 0;
  });
}

absl::StatusOr<std::vector<ColdRows::Listed>> ColdRows::ReadLists(
    const View& view, int64_t clock, size_t most, std::optional<std::string>& next) const {
  const std::string first = next->empty() ? ListKey(clock + 1, 0) : *next;
  next.reset();
  std::vector<Listed> listed;
  PARAMD_RETURN_IF_ERROR(
      view.Scan(first, prefix_ + "m", [&](std::string_view key, std::string_view list) {
        if (listed.size() >= most) next = key;
        const uint32_t batch = __builtin_bswap32(ItemAt<uint32_t>(key, key.size() - 4));
        for (size_t at = 0; !next && at < list.size(); at += sizeof(RowAge)) {
          const auto row = ItemAt<RowAge>(list, at);
          if (row.written_at > clock) listed.push_back({row.id, batch});
        }
        return !next;
      }));
  return listed;
}

}  // namespace paramd::server
