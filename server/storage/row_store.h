#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/storage/lock_set.h"
#include "server/storage/row_format.h"
#include "server/storage/row_index.h"
#include "server/storage/shard_resources.h"
#include "server/storage/slot_set.h"
#include "server/storage/stripes.h"

namespace paramd::server {

// The rows of a table that are in memory, each with a count and the time of its last write. Values
// are in the back end's memory, and the rest is on the host.
//
// Thread-safe. A slot is a row's only while its stripe is locked: to read it, with a reader's lock,
// and to change it, with LockToChange. The methods that take a slot or a stripe need that lock, and
// the others take their own.
class RowStore {
 public:
  struct Stripe {
    Stripe(const RowSlots& slots, size_t number) : index(slots, number) {}
    // Guards no field: it covers the index, and the records and values of its rows.
    mutable absl::Mutex mu;
    RowIndex index;
  };
  // Takes the floats of a row's view from `offset` on. Only an image can come in several runs.
  using TakeRun = absl::FunctionRef<void(size_t row, size_t offset, std::span<const float> run)>;

  RowStore(const RowFormat& format, const ShardResources& resources);

  const RowFormat& format() const { return format_; }
  RowSlots& slots() const { return *slots_; }
  const Stripe& stripe(size_t number) const { return stripes_[number]; }

  int64_t clock() const { return clock_; }
  // Before it has rows.
  void SetClock(int64_t clock) { clock_ = clock; }
  // Returns whether it has moved some rows' times up to Clamped.
  bool Tick();
  // A record keeps 32 bits of a time, so no row counts as older than this allows.
  int64_t Clamped(int64_t written_at) const;
  int64_t WrittenAt(const RowRecord& record) const {
    const int64_t now = clock_;
    return now - (static_cast<uint32_t>(now) - record.written_at);
  }

  // Locks the stripes [first, end) for which wanted(stripe) holds. Once for each LockSet.
  void LockToChange(size_t first, size_t end, absl::FunctionRef<bool(size_t)> wanted,
                    LockSet& locks) const;
  void LockToChange(size_t stripe, LockSet& locks) const;

  // kNoSlot for those that are absent.
  std::vector<uint32_t> Find(size_t stripe, std::span<const int64_t> ids) const;
  void Read(std::span<const uint32_t> slots, RowView view, TakeRun take) const;
  // Adds them to `rows`.
  void Read(std::span<const uint32_t> slots, RowView view, HostRows& rows) const;
  // From images, or as they are stored.
  void Write(std::span<const uint32_t> slots, RowView view, const float* values);
  void MarkWritten(uint32_t slot) { MarkWritten(slot, slots_->RecordAt(slot)); }
  void MarkWritten(uint32_t slot, RowRecord& record) {
    record.written_at = static_cast<uint32_t>(clock_.load(std::memory_order_relaxed));
    NoteUse(slot, /*is_written=*/true);
  }
  void MarkUsed(uint32_t slot) const { NoteUse(slot, /*is_written=*/false); }
  void SetCounts(uint32_t slot, uint32_t updates, int64_t written_at);

  // Adds distinct ids that are absent, with values of zeros, and returns their slots.
  std::vector<uint32_t> Add(size_t stripe, std::span<const int64_t> ids);
  // The same with their counts, and their values in a view that Write takes.
  void Add(size_t stripe, const HostRows& rows, RowView view);
  void Remove(size_t stripe, std::span<const uint32_t> slots, bool are_spilled);

  // Moves rows into the free slots, so that the memory of the last ones goes back to the pool.
  void Compact();
  // The rows of every `stride`-th slot that were last written by `time`. Nothing changes meanwhile.
  void ForEachRow(int64_t stride, int64_t time,
                  absl::FunctionRef<void(int64_t id, int64_t written_at)> visit) const;
  // Up to `most` rows that have not been used since the last time round, by the clock algorithm.
  // Adds the number of slots that it has passed to `passed`.
  std::vector<int64_t> ChooseUnused(size_t most, int64_t& passed);

  // A row is due while a snapshot has yet to take it. It may move meanwhile, but not change or go.
  //
  // Makes all rows due, or those written after `clock` and those of `ids`. Of the latter it leaves
  // the absent ones in `ids`. Returns how many are due. Call ForgetDue before the set goes.
  int64_t MarkDue(SlotSet& due, std::optional<int64_t> clock, std::vector<int64_t>& ids);
  void ForgetDue(SlotSet& due);
  std::vector<int64_t> FindDue(const SlotSet& due, const StripedIds& ids) const;
  // These add the rows that they take to `rows`.
  void TakeDue(SlotSet& due, std::span<const int64_t> ids, RowView view, HostRows& rows) const;
  void TakeNextDue(SlotSet& due, RowView view, HostRows& rows) const;
  // For any snapshot.
  void RemoveDue(std::vector<uint32_t>& slots) const;
  bool HasDue() const;

 private:
  void NoteUse(uint32_t slot, bool is_written) const {
    // Most stores would change nothing, and only take the cache line from another core.
    SlotGroup& group = slots_->GroupOf(slot);
    const uint32_t bit = uint32_t{1} << slot % SlotGroup::kSlots;
    if ((group.used.load(std::memory_order_relaxed) & bit) == 0) {
      group.used.fetch_or(bit, std::memory_order_relaxed);
    }
    const auto now = static_cast<uint32_t>(clock_.load(std::memory_order_relaxed));
    if (is_written && group.newest_write.load(std::memory_order_relaxed) != now) {
      group.newest_write.store(now, std::memory_order_relaxed);
    }
  }
  // For one that may be written beside a step, which moves the clock.
  void NoteArrival(uint32_t slot) const;
  std::vector<uint32_t> Insert(size_t stripe, std::span<const int64_t> ids);
  // Calls fill(row, offset, run) for all of their stored floats.
  void Fill(std::span<const uint32_t> slots,
            absl::FunctionRef<void(size_t, size_t, std::span<float>)> fill);

  const RowFormat format_;
  const kernels::Backend& backend_;
  const std::shared_ptr<RowSlots> slots_;
  std::atomic<int64_t> clock_ = 0;

  // Shared by all who change rows, and taken before their stripes' locks. Whoever goes through the
  // slots has it alone.
  mutable absl::Mutex slots_mu_;
  int64_t clock_hand_ ABSL_GUARDED_BY(slots_mu_) = 0;
  std::deque<Stripe> stripes_;
  // Taken after a stripe's lock. It also covers the sets.
  mutable absl::Mutex due_mu_;
  std::vector<SlotSet*> due_ ABSL_GUARDED_BY(due_mu_);
};

}  // namespace paramd::server
