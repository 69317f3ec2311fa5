#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/write.h"
#include "paramd/state.h"

// What edits and loads share.
namespace paramd::client {

// Tells one edit or load from another. It is the same in every process. Not thread-safe.
class Digest {
 public:
  template <class Item>
  Digest& Add(std::span<const Item> items) {
    return AddBytes(std::as_bytes(items));
  }
  Digest& Add(std::string_view text) { return Add(std::span(text)); }
  Digest& Add(int64_t number) { return Add(std::span<const int64_t>(&number, 1)); }
  uint64_t value() const { return value_; }

 private:
  Digest& AddBytes(std::span<const std::byte> bytes);

  uint64_t value_ = 0;
};

// The position of each id's last appearance, in ascending order.
std::vector<size_t> LastOfEach(std::span<const int64_t> ids);

// Routes rows of any width. The result borrows them.
Payload::Sparse RouteAnyRows(const RowsIn& rows, int shard_count);

// A job's layout, with the slots of its optimizer state.
struct JobSchema {
  static absl::StatusOr<JobSchema> Of(Session& session);

  absl::StatusOr<const v1::StateSchema::Slots*> SlotsOfTensor(int tensor) const;
  absl::StatusOr<const v1::StateSchema::Slots*> SlotsOfTable(int table) const;

  std::shared_ptr<const JobLayout> layout;
  v1::StateSchema schema;
};

// A slot that is loaded: what the job says of it, and its place among those given.
struct MatchedSlot {
  const v1::StateSchema::Slot* schema;
  size_t given;
};
// In the job's order. Only "average" may be missing.
absl::StatusOr<std::vector<MatchedSlot>> MatchSlots(const v1::StateSchema::Slots& slots,
                                                    const std::vector<std::string>& given);
std::vector<std::string> NamesOf(const std::vector<Slot>& slots);
Shape SlotShape(const v1::StateSchema::Slot& slot, const v1::TensorSpec& tensor);
absl::Status CheckSlotShape(const Slot& slot, const Shape& shape);
absl::Status CheckSlotValues(const v1::StateSchema::Slot& slot, std::span<const float> values);

}  // namespace paramd::client
