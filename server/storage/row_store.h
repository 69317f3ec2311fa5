#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/storage/row_index.h"
#include "server/storage/shard_resources.h"
#include "server/storage/stripes.h"

namespace paramd::server {

// Images of floats under ids, each with a count and the time of its last write. It knows nothing of
// what they mean. Images are in the back end's memory, and the rest is on the host.
//
// Any thread may read. Changes come from one thread, or from several on distinct stripes.
class RowStore {
 public:
  struct Stripe {
    Stripe(const RowSlots& slots, size_t number, bool keeps_order)
        : index(slots, number, keeps_order) {}

    // Guards no field: it keeps readers from the index and from the records and images of its rows
    // while they change, but the one thread that changes them reads them without it.
    mutable absl::Mutex mu;
    RowIndex index;
  };

  struct Entry {
    int64_t id;
    int64_t written_at;
    uint32_t slot;
    uint32_t updates;
  };

  // `row_floats` is `image_floats` and any padding. Only a store that keeps order can evict.
  RowStore(size_t image_floats, size_t row_floats, bool keeps_order,
           const ShardResources& resources);

  size_t image_floats() const { return image_floats_; }
  int64_t size() const { return slots_->in_use(); }
  RowSlots& slots() const { return *slots_; }
  Stripe& stripe(size_t number) { return stripes_[number]; }
  const Stripe& stripe(size_t number) const { return stripes_[number]; }

  // Sets memory aside so that all the ids can be written, whatever is removed meanwhile.
  absl::StatusOr<RowSlots::Promise> Reserve(std::span<const int64_t> ids,
                                            const std::string& table) const;
  // The same for a caller that searches by itself. count_absent() gives the distinct absent ids.
  absl::StatusOr<RowSlots::Promise> Reserve(int64_t ids, absl::FunctionRef<int64_t()> count_absent,
                                            const std::string& table) const;
  // Adds distinct ids that are absent, with images of zeros, and returns their slots. Their stripe
  // must be locked.
  std::vector<uint32_t> Add(Stripe& stripe, std::span<const int64_t> ids, int64_t now);
  // Removes those that are present.
  void Remove(std::span<const int64_t> ids);
  // The next rows to remove, until it gives none: those last written at or before `idle_since`, and
  // then the oldest while more than `most` are left.
  std::vector<int64_t> NextToEvict(int64_t idle_since, int64_t most);

  // A stripe's rows, by ascending slot.
  std::vector<Entry> List(size_t stripe) const;
  // Those of the ids that are present. Within a stripe they keep their order.
  std::vector<Entry> Find(std::span<const int64_t> ids) const;

  // For checkpoints. Nothing may change a row while it is saved. Load ignores the entries' slots.
  void Save(std::span<const Entry> rows, float* images) const;
  absl::Status Load(std::span<const Entry> rows, const float* images, const std::string& table);
  void FinishLoading();
  // Their stripes must be locked, unless nobody reads yet.
  void WriteImages(std::span<const uint32_t> slots, const float* images);

 private:
  Entry EntryAt(uint32_t slot) const;
  int64_t CountAbsent(std::span<const int64_t> ids) const;

  const size_t image_floats_;
  const kernels::Backend& backend_;
  const std::shared_ptr<RowSlots> slots_;
  std::deque<Stripe> stripes_;
};

}  // namespace paramd::server
