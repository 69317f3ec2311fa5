#include "client/python/pooling/deduplicate.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <numeric>

namespace paramd::pooling {
namespace {

constexpr int kDigitBits = 11;
constexpr size_t kDigits = size_t{1} << kDigitBits;
// Up to this many, comparing is quicker than counting digits.
constexpr size_t kFewEntries = 128;

struct Entry {
  int64_t id;
  size_t position;
};

// A stable counting sort.
template <class Digit>
void SortByDigit(std::span<const Entry> from, std::span<Entry> to, const Digit& digit) {
  std::array<size_t, kDigits> next = {};
  for (const Entry& entry : from) ++next[digit(entry)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
  for (const Entry& entry : from) to[next[digit(entry)]++] = entry;
}

// Sorts by the two highest digits of the ids' range, and then each run that agrees in those. That
// leaves nothing to do for a few million rows, and almost nothing for hashed ids.
void Sort(std::span<Entry> entries, std::span<Entry> scratch) {
  if (entries.size() <= kFewEntries) {
    std::ranges::sort(entries, {}, &Entry::id);
    return;
  }
  int64_t least = entries[0].id;
  int64_t most = least;
  for (const Entry& entry : entries) {
    least = std::min(least, entry.id);
    most = std::max(most, entry.id);
  }
  if (least == most) return;
  const auto distance = [least](int64_t id) {
    return static_cast<uint64_t>(id) - static_cast<uint64_t>(least);
  };
  const int shift = std::max(static_cast<int>(std::bit_width(distance(most))) - 2 * kDigitBits, 0);
  const auto key = [&](const Entry& entry) { return distance(entry.id) >> shift; };
  scratch = scratch.first(entries.size());
  SortByDigit(entries, scratch, [&](const Entry& entry) { return key(entry) % kDigits; });
  SortByDigit(scratch, entries, [&](const Entry& entry) { return key(entry) / kDigits; });
  if (shift == 0) return;
  for (size_t first = 0, end = 0; first < entries.size(); first = end) {
    while (end < entries.size() && key(entries[end]) == key(entries[first])) ++end;
    if (end - first > 1) Sort(entries.subspan(first, end - first), scratch);
  }
}

}  // namespace

std::vector<int64_t> Deduplicate(std::span<const int64_t> ids, std::optional<int64_t> padding,
                                 std::span<int64_t> places) {
  const auto memory = std::make_unique_for_overwrite<Entry[]>(2 * ids.size());
  size_t size = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == padding) {
      places[i] = kNoPlace;
    } else {
      memory[size++] = {ids[i], i};
    }
  }
  if (size == 0) return {};
  const std::span entries(memory.get(), size);
  Sort(entries, {memory.get() + size, size});

  std::vector<int64_t> distinct(size);
  int64_t place = 0;
  int64_t previous = entries[0].id;
  // Without a branch, since whether an id repeats cannot be predicted.
  for (const Entry& entry : entries) {
    place += entry.id != previous;
    distinct[place] = previous = entry.id;
    places[entry.position] = place;
  }
  distinct.resize(place + 1);
  return distinct;
}

}  // namespace paramd::pooling
