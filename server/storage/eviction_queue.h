#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

#include "server/storage/stripes.h"

namespace paramd::server {

// A row's place in the order of eviction, which depends on nothing that a checkpoint lacks.
struct RowAge {
  bool operator==(const RowAge&) const = default;
  bool operator<(const RowAge& other) const {
    if (written_at != other.written_at) return written_at < other.written_at;
    return std::tuple(StripeOf(id), id) < std::tuple(StripeOf(other.id), other.id);
  }

  int64_t written_at;
  int64_t id;
};

// The oldest rows of a table. Keeping all rows in order would take two links in each, so the table
// is searched for a small share of them whenever this runs out. An entry whose row has been written
// or removed since is stale, and stays. Not thread-safe.
class EvictionQueue {
 public:
  bool empty() const { return heap_.empty(); }
  // No row is older.
  const RowAge& front() const { return heap_.front(); }
  // No row is older than this either. Empty before the first search.
  const std::optional<RowAge>& floor() const { return floor_; }

  // Search with these three: it keeps the `most` oldest of the rows that it is offered. If one of
  // the rows is given as `last`, it keeps none that is newer.
  void BeginSearch(size_t most, std::optional<RowAge> last) {
    Clear();
    most_ = most;
    newest_ = last;
    if (last) heap_.push_back(*last);
  }
  void Offer(RowAge row) {
    if (newest_ && !(row < *newest_)) return;
    heap_.push_back(row);
    if (heap_.size() >= most_ + most_ / 4 + 1) KeepOldest();
  }
  void EndSearch() {
    if (heap_.empty()) return;
    KeepOldest();
    heap_.shrink_to_fit();
    std::ranges::make_heap(heap_, IsNewer);
    floor_ = front();
  }

  RowAge Pop() {
    const RowAge oldest = front();
    while (!empty() && front() == oldest) {
      std::ranges::pop_heap(heap_, IsNewer);
      heap_.pop_back();
    }
    floor_ = oldest;
    return oldest;
  }

  // For a row that gets a time which is no later than that of the last search.
  void Note(RowAge row) {
    if (floor_ && row < *floor_) floor_ = row;
    if (!newest_ || *newest_ < row) return;
    heap_.push_back(row);
    std::ranges::push_heap(heap_, IsNewer);
    if (heap_.size() > 2 * most_) Clear();
  }

  void Clear() {
    heap_ = {};
    newest_.reset();
  }

 private:
  static bool IsNewer(const RowAge& a, const RowAge& b) { return b < a; }

  void KeepOldest() {
    const auto last = heap_.begin() + static_cast<ptrdiff_t>(std::min(most_, heap_.size()) - 1);
    std::nth_element(heap_.begin(), last, heap_.end());
    newest_ = *last;
    heap_.erase(last + 1, heap_.end());
  }

  size_t most_ = 0;
  std::vector<RowAge> heap_;
  // It has all rows up to this one.
  std::optional<RowAge> newest_;
  std::optional<RowAge> floor_;
};

}  // namespace paramd::server
