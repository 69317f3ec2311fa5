#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/storage/tiered_rows.h"

namespace paramd::server {

// The rows of a TieredRows at one moment, or those that had changed by then, to be read while it
// goes on changing. Hot rows are taken from memory, once each, and the caller must take one before
// it changes. Cold rows come from a frozen view of the disk.
//
// Thread-safe, but for the reading of cold rows.
class RowCapture {
 public:
  // An earlier moment.
  struct Since {
    int64_t position;
    int64_t clock;
  };

  // In the task that applies changes, between two. The journal must reach back to `since`.
  RowCapture(std::shared_ptr<TieredRows> rows, std::optional<Since> since, RowView view);
  ~RowCapture() { Release(); }
  RowCapture(const RowCapture&) = delete;
  RowCapture& operator=(const RowCapture&) = delete;

  const RowFormat& format() const { return rows_->hot().format(); }
  int64_t clock() const { return clock_; }
  // All rows of that moment.
  int64_t table_size() const { return table_size_; }
  // Those that it gives from memory.
  int64_t hot_size() const { return hot_size_; }
  // The changed ids that were not in memory, before any is read.
  int64_t journaled_size() const { return std::ssize(journaled_); }

  std::vector<int64_t> FindDue(const StripedIds& ids) const {
    return rows_->hot().FindDue(due_, ids);
  }
  // Those that have not been taken yet.
  HostRows Take(std::span<const int64_t> ids);
  // A batch of any of them, or none at the end.
  HostRows TakeNext();
  // No more hot rows are taken, and they may change or leave memory.
  void Release() { rows_->hot().ForgetDue(due_); }

  bool has_more_cold() const {
    return next_journaled_ < journaled_.size() || next_key_ || next_list_;
  }
  // A batch, which may be empty. Adds the changed ids that have no row to `deleted`.
  absl::StatusOr<HostRows> NextCold(std::vector<int64_t>& deleted);

  // Before any is read: how many it gives, if that is known without reading them.
  std::optional<int64_t> cold_size() const;

 private:
  absl::StatusOr<HostRows> NextJournaled(std::vector<int64_t>& deleted);
  absl::StatusOr<HostRows> NextStored();
  // Reading a row by its id takes about ten times as long as in a scan.
  absl::StatusOr<bool> AreListsShort() const;

  const std::shared_ptr<TieredRows> rows_;
  const std::optional<Since> since_;
  const RowView view_;
  const int64_t clock_;
  const int64_t table_size_;
  int64_t hot_size_ = 0;
  // The store's lock covers it.
  SlotSet due_;

  // The ids of the journal that were not in memory, in order.
  std::vector<int64_t> journaled_;
  // Null if no row was cold.
  std::unique_ptr<ColdRows::View> cold_;
  ColdRows::Summary summary_;
  size_t next_journaled_ = 0;
  // Where a scan goes on, or else the reading of lists.
  std::optional<uint64_t> next_key_;
  std::optional<std::string> next_list_;
};

}  // namespace paramd::server
