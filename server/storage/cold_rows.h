#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/storage/eviction_queue.h"
#include "server/storage/key_value_store.h"
#include "server/storage/row_format.h"

namespace paramd::server {

// The rows of a table that are on disk. A row is there or in memory, and never in both, so one on
// disk takes no memory of its own. Values are as they are stored. Errors are KeyValueStore's.
// Thread-safe, but the calls that change one id must not overlap.
//
// After a prefix of its own, its keys are:
//
//   'r' ScanKey                   a row
//   'a' time, stripe, id          nothing: the order of eviction, if the table evicts
//   'l' newest time, batch        the ids and times of one batch that was put, to find changes by
class ColdRows {
 public:
  using View = KeyValueStore::View;

  // What a reader of changes must know beside a view.
  struct Summary {
    int64_t size = 0;
    // No row was written later.
    int64_t newest_write = std::numeric_limits<int64_t>::min();
    // The lists have all rows that were written after this.
    int64_t listed_after = std::numeric_limits<int64_t>::min();
  };
  // A row may have been put in several batches, and only its last counts.
  struct Listed {
    bool operator<(const Listed& other) const {
      return std::pair(id, batch) < std::pair(other.id, other.batch);
    }
    int64_t id;
    uint32_t batch;
  };

  ColdRows(std::shared_ptr<KeyValueStore> store, uint32_t number, const RowFormat& format,
           bool keeps_ages);
  ~ColdRows() { store_->Drop(prefix_); }

  KeyValueStore& store() const { return *store_; }
  Summary summary() const;

  // The rows must be absent. Unless they are listed, a search for changes before them reads all.
  absl::Status Put(const HostRows& rows, bool are_listed);
  // For rows as Get has given them.
  absl::Status Erase(const HostRows& rows);
  // Keeps the lists no longer than about twice the table.
  absl::Status TrimLists();

  // Those that are there, once each.
  absl::StatusOr<HostRows> Get(const View& view, std::span<const int64_t> ids) const;
  // Those that are there from their batch.
  absl::StatusOr<HostRows> Get(const View& view, std::vector<Listed> listed) const;
  // Up to `most` rows whose ScanKey lies in [first, last], in its order.
  absl::StatusOr<HostRows> Scan(const View& view, uint64_t first, uint64_t last, size_t most) const;
  // Offers the queue its oldest `most`.
  absl::Status OfferOldest(size_t most, EvictionQueue& queue) const;
  // About `most` of the listed rows that were written after `clock`. `next` is empty at first, and
  // null after the last.
  absl::StatusOr<std::vector<Listed>> ReadLists(const View& view, int64_t clock, size_t most,
                                                std::optional<std::string>& next) const;

 private:
  absl::StatusOr<HostRows> Get(const View& view, std::span<const int64_t> ids,
                               std::vector<uint32_t>* batches) const;
  void AddRow(std::string_view value, HostRows& rows) const;
  void AppendRowKey(uint64_t scan_key, std::string& to) const;
  void AppendAgeKey(RowAge row, std::string& to) const;
  std::string ListKey(int64_t newest_write, uint32_t batch) const;

  const std::shared_ptr<KeyValueStore> store_;
  const std::string prefix_;
  const size_t floats_;
  const bool keeps_ages_;
  std::atomic<uint32_t> last_batch_ = 0;

  mutable absl::Mutex mu_;
  Summary summary_ ABSL_GUARDED_BY(mu_);
  int64_t listed_ ABSL_GUARDED_BY(mu_) = 0;
  // There is no list before this time.
  int64_t first_list_ ABSL_GUARDED_BY(mu_) = std::numeric_limits<int64_t>::max();
};

}  // namespace paramd::server
