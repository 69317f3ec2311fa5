#include "client/cpp/data/state_reads.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/cpp/data/changes.h"
#include "client/cpp/data/stored_scan.h"
#include "common/base/limits.h"

namespace paramd::client {
namespace {

absl::Status BadAnswer(const std::string& name) {
  return absl::InternalError("a shard sent state that does not fit " + Quote(name));
}

template <class Item>
void Reorder(const std::vector<size_t>& order, std::vector<Item>& items) {
  const size_t width = items.size() / std::max<size_t>(order.size(), 1);
  std::vector<Item> ordered(items.size());
  for (size_t i = 0; i < order.size(); ++i) {
    std::copy_n(&items[order[i] * width], width, &ordered[i * width]);
  }
  items = std::move(ordered);
}

// Returns where each has come from.
std::vector<size_t> SortByIds(RowCounts& counts) {
  std::vector<size_t> order(counts.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return counts.ids[i]; });
  for (auto* column : {&counts.ids, &counts.updates, &counts.idle}) Reorder(order, *column);
  return order;
}

std::vector<std::string> NamesWithState(const JobLayout& layout, std::vector<std::string> tensors) {
  std::erase_if(tensors, [&](const std::string& name) {
    return layout.spec().tensors(*layout.FindTensor(name)).buffer();
  });
  for (const v1::TableSpec& table : layout.spec().tables()) tensors.push_back(table.name());
  return tensors;
}

// Puts the pieces of a stored job's state together.
class StateReader {
 public:
  explicit StateReader(const std::shared_ptr<const StoredJob>& job)
      : job_(job), schema_{{job, &job->layout}, job->schema} {}

  absl::StatusOr<OptimizerState> Read(const OptionalNames& names) && {
    const JobLayout& layout = job_->layout;
    request_.set_state(true);
    for (const std::string& name : names ? *names : NamesWithState(layout, job_->tensor_names)) {
      if (places_.contains(name)) continue;
      if (!layout.Has(name)) return layout.FindTensor(name).status();
      PARAMD_RETURN_IF_ERROR(
          Within(Quote(name), layout.FindTensor(name).ok() ? AddTensor(name) : AddTable(name)));
    }
    StoredScan scan(job_, request_);
    while (!places_.empty()) {
      PARAMD_ASSIGN_OR_RETURN(const v1::ReadCheckpointResponse* response, scan.Next());
      if (response == nullptr) break;
      for (const auto& piece : response->state()) PARAMD_RETURN_IF_ERROR(Take(piece));
      for (const auto& rows : response->weights().sparse())
        PARAMD_RETURN_IF_ERROR(Take(rows, false));
      for (const auto& rows : response->candidates()) PARAMD_RETURN_IF_ERROR(Take(rows, true));
    }
    for (TableState& table : state_.tables) {
      const std::vector<size_t> order = SortByIds(table.rows);
      for (Slot& slot : table.slots) {
        slot.shape[0] = std::ssize(order);
        Reorder(order, slot.values);
      }
      if (table.candidates) SortByIds(*table.candidates);
    }
    state_.step = job_->info.step;
    state_.schedules = job_->schema.schedules();
    return std::move(state_);
  }

 private:
  absl::Status AddTensor(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, job_->layout.FindTensor(name));
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, schema_.SlotsOfTensor(index));
    places_[name] = state_.tensors.size();
    TensorState& tensor = state_.tensors.emplace_back(TensorState{name});
    for (const v1::StateSchema::Slot& slot : slots->slots()) {
      const Shape shape = SlotShape(slot, job_->layout.spec().tensors(index));
      tensor.slots.push_back({slot.name(), shape, std::vector<float>(ElementCount(shape))});
    }
    request_.add_tensors(name);
    return absl::OkStatus();
  }

  absl::Status AddTable(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, job_->layout.FindTable(name));
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, schema_.SlotsOfTable(index));
    const v1::TableSpec& spec = job_->layout.spec().tables(index);
    places_[name] = state_.tables.size();
    TableState& table = state_.tables.emplace_back(TableState{name});
    for (const v1::StateSchema::Slot& slot : slots->slots()) {
      table.slots.push_back({slot.name(), slot.per_row() ? Shape{0} : Shape{0, spec.dim()}, {}});
    }
    if (spec.admit_after() > 1) table.candidates.emplace();
    request_.add_tables(name);
    return absl::OkStatus();
  }

  template <class State>
  State* Find(const std::string& name, std::vector<State>& states) const {
    const auto found = places_.find(name);
    const bool is_known = found != places_.end() && found->second < states.size();
    return is_known ? &states[found->second] : nullptr;
  }

  absl::Status Take(const v1::StatePiece& piece) {
    TensorState* tensor = Find(piece.tensor(), state_.tensors);
    if (tensor == nullptr) return BadAnswer(piece.tensor());
    // So that all that is read can be loaded.
    tensor->updates = std::min(piece.updates(), kMaxLoadedCount);
    const auto count = static_cast<int64_t>(piece.data().size() / sizeof(float));
    if (count == 0) return absl::OkStatus();
    if (piece.slot() < 0 || piece.slot() >= std::ssize(tensor->slots) || piece.offset() < 0 ||
        piece.offset() > std::ssize(tensor->slots[piece.slot()].values) - count) {
      return BadAnswer(piece.tensor());
    }
    std::memcpy(&tensor->slots[piece.slot()].values[piece.offset()], piece.data().data(),
                count * sizeof(float));
    return absl::OkStatus();
  }

  absl::Status Take(const v1::Rows& rows, bool are_candidates) {
    TableState* table = Find(rows.table(), state_.tables);
    if (table == nullptr || (are_candidates && !table->candidates)) return BadAnswer(rows.table());
    if (are_candidates) return AppendCounts(rows, *table->candidates);
    PARAMD_RETURN_IF_ERROR(AppendCounts(rows, table->rows));
    PARAMD_ASSIGN_OR_RETURN(const int index, job_->layout.FindTable(rows.table()));
    const int64_t dim = job_->layout.spec().tables(index).dim();
    const auto width_of = [&](const Slot& slot) { return slot.shape.size() == 1 ? 1 : dim; };
    int64_t width = dim;
    for (const Slot& slot : table->slots) width += width_of(slot);
    std::vector<float> images;
    AppendItems(rows.data(), images);
    if (images.size() != rows.ids().size() / sizeof(int64_t) * width)
      return BadAnswer(rows.table());
    for (auto at = images.begin(); at != images.end();) {
      at += dim;
      for (Slot& slot : table->slots) {
        slot.values.insert(slot.values.end(), at, at + width_of(slot));
        at += width_of(slot);
      }
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<const StoredJob> job_;
  const JobSchema schema_;
  v1::ReadCheckpointRequest request_;
  OptimizerState state_;
  // In the state's tensors or tables.
  absl::flat_hash_map<std::string, size_t> places_;
};

// Adds to `state` what a copy of the job's present step has.
absl::Status ReadCopy(Session& session, const OptionalNames& names, OptimizerState& state) {
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::OpenSnapshotRequest>());
  request.set_state(true);
  if (names) request.mutable_only()->mutable_names()->Add(names->begin(), names->end());
  const auto read = [&](const std::shared_ptr<const StoredJob>& snapshot) {
    PARAMD_ASSIGN_OR_RETURN(OptimizerState part, StateReader(snapshot).Read(names));
    state.step = part.step;
    state.schedules = std::move(part.schedules);
    std::ranges::move(part.tensors, std::back_inserter(state.tensors));
    std::ranges::move(part.tables, std::back_inserter(state.tables));
    return absl::OkStatus();
  };
  const auto no_room = [](const absl::Status& cause) {
    return Within("optimizer state is read from a copy of one step", cause);
  };
  return session.RetryRead(session.cluster->Deadline(), [&] {
    return StoredJob::WithSnapshot(session.cluster, request, read, no_room);
  });
}

// Copies as many at a time as there is room for.
absl::Status ReadInParts(Session& session, std::span<const std::string> names,
                         OptimizerState& state) {
  const size_t half = names.size() / 2;
  for (const auto part : {names.first(half), names.subspan(half)}) {
    const absl::Status status = ReadCopy(session, std::vector(part.begin(), part.end()), state);
    const bool can_split = absl::IsResourceExhausted(status) && part.size() > 1;
    PARAMD_RETURN_IF_ERROR(can_split ? ReadInParts(session, part, state) : status);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<OptimizerState> ReadOptimizerState(Session& session, const OptionalNames& names) {
  OptimizerState state;
  absl::Status whole = ReadCopy(session, names, state);
  if (whole.ok()) return state;
  if (!absl::IsResourceExhausted(whole)) return whole;

  // Parts are of one step only if nothing changes the job meanwhile.
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse before, session.Refresh());
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> tensors, session.TensorNames());
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith({}));
  std::vector<std::string> wanted = names ? *names : NamesWithState(*layout, tensors);
  absl::flat_hash_set<std::string> seen;
  std::erase_if(wanted, [&](const std::string& name) { return !seen.insert(name).second; });
  if (wanted.size() < 2) return whole;
  PARAMD_RETURN_IF_ERROR(ReadInParts(session, wanted, state));
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse after, session.Refresh());
  if (after.cursor().position() == before.cursor().position()) return state;
  return WithMessage(
      whole, absl::StrFormat("%s; the job changed while it was read in parts, so pause its workers",
                             whole.message()));
}

absl::StatusOr<OptimizerState> ReadOptimizerState(const StoredJob& checkpoint,
                                                  const OptionalNames& names) {
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const StoredJob> job, checkpoint.WithSchema());
  return StateReader(job).Read(names);
}

}  // namespace paramd::client
