#include "client/cpp/data/changes.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "common/base/hash.h"

namespace paramd::client {
namespace {

absl::StatusOr<const v1::StateSchema::Slots*> SlotsAt(
    const v1::StateSchema& schema, const google::protobuf::RepeatedField<int>& groups, int index) {
  if (index >= groups.size()) return Forbidden("it was added to the job during this call");
  if (groups[index] < 0) return Invalid("it is a buffer, which has no optimizer state");
  return &schema.groups().at(groups[index]);
}

}  // namespace

Digest& Digest::AddBytes(std::span<const std::byte> bytes) {
  // Several lanes, so that no multiplication waits for the one before.
  std::array<uint64_t, 8> lanes{};
  value_ = Mix(value_ ^ bytes.size());
  const auto absorb = [&](const std::byte* from, size_t size) {
    decltype(lanes) words{};
    std::memcpy(words.data(), from, size);
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = Mix(lanes[i] ^ words[i]);
  };
  for (; bytes.size() >= sizeof(lanes); bytes = bytes.subspan(sizeof(lanes))) {
    absorb(bytes.data(), sizeof(lanes));
  }
  if (!bytes.empty()) absorb(bytes.data(), bytes.size());
  for (const uint64_t lane : lanes) value_ = Mix(value_ ^ lane);
  return *this;
}

std::vector<size_t> LastOfEach(std::span<const int64_t> ids) {
  absl::flat_hash_set<int64_t> seen;
  std::vector<size_t> positions;
  for (size_t i = ids.size(); i > 0; --i) {
    if (seen.insert(ids[i - 1]).second) positions.push_back(i - 1);
  }
  std::ranges::reverse(positions);
  return positions;
}

Payload::Sparse RouteAnyRows(const RowsIn& rows, int shard_count) {
  return {&rows, RouteIds(rows.ids, rows.values.size() / std::max<size_t>(rows.ids.size(), 1),
                          shard_count)};
}

absl::StatusOr<JobSchema> JobSchema::Of(Session& session) {
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse description,
                          session.Refresh(absl::InfiniteFuture(), /*with_schema=*/true));
  PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<const JobLayout> layout, session.LayoutWith({}));
  return JobSchema{std::move(layout), description.schema()};
}

absl::StatusOr<const v1::StateSchema::Slots*> JobSchema::SlotsOfTensor(int tensor) const {
  return SlotsAt(schema, schema.tensor_groups(), tensor);
}

absl::StatusOr<const v1::StateSchema::Slots*> JobSchema::SlotsOfTable(int table) const {
  return SlotsAt(schema, schema.table_groups(), table);
}

absl::StatusOr<std::vector<MatchedSlot>> MatchSlots(const v1::StateSchema::Slots& slots,
                                                    const std::vector<std::string>& given) {
  std::vector<MatchedSlot> matched;
  std::vector<std::string> names;
  bool is_complete = true;
  for (const v1::StateSchema::Slot& slot : slots.slots()) {
    names.push_back(slot.name());
    const auto found = std::ranges::find(given, slot.name());
    is_complete &= found != given.end() || slot.name() == "average";
    if (found != given.end())
      matched.push_back({&slot, static_cast<size_t>(found - given.begin())});
  }
  if (is_complete && matched.size() == given.size()) return matched;
  return Invalid("its optimizer in the job keeps [%s], but the state has [%s]",
                 absl::StrJoin(names, ", "), Shorten(absl::StrJoin(given, ", "), 200));
}

std::vector<std::string> NamesOf(const std::vector<Slot>& slots) {
  std::vector<std::string> names;
  names.reserve(slots.size());
  for (const Slot& slot : slots) names.push_back(slot.name);
  return names;
}

Shape SlotShape(const v1::StateSchema::Slot& slot, const v1::TensorSpec& tensor) {
  const std::span<const int64_t> shape = ShapeOf(tensor);
  if (!slot.per_row()) return {shape.begin(), shape.end()};
  return {ElementCount(shape) / std::max<int64_t>(RowElements(shape), 1)};
}

absl::Status CheckSlotShape(const Slot& slot, const Shape& shape) {
  if (slot.shape == shape && std::ssize(slot.values) == ElementCount(shape)) {
    return absl::OkStatus();
  }
  return Invalid("%s must have the shape %s, but has %s and %s", Quote(slot.name),
                 FormatShape(shape), FormatShape(slot.shape),
                 Count(std::ssize(slot.values), "value"));
}

absl::Status CheckSlotValues(const v1::StateSchema::Slot& slot, std::span<const float> values) {
  const float least = slot.squares() ? 0 : -FLT_MAX;
  const auto bad =
      std::ranges::find_if_not(values, [&](float one) { return one >= least && one <= FLT_MAX; });
  if (bad == values.end()) return absl::OkStatus();
  return Invalid("%s holds %s, but must be finite%s", Quote(slot.name()), FormatNumber(*bad),
                 slot.squares() ? " and at least 0" : "");
}

}  // namespace paramd::client
