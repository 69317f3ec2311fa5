// Reads the optimizer state and the inits of a job or a checkpoint.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/cpp/changes.h"
#include "client/cpp/stored_scan.h"
#include "paramd/checkpoint.h"
#include "proto/config_json.h"
#include "proto/job_form.h"
#include "proto/limits.h"
#include "proto/row_initializer.h"

namespace paramd {
namespace {

using client::StoredJob;
using OptionalNames = std::optional<std::vector<std::string>>;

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

// Puts the pieces of a stored job's state together.
class StateReader {
 public:
  explicit StateReader(const std::shared_ptr<const StoredJob>& job)
      : job_(job), outlined_{{job, &job->layout}, job->outline} {}

  absl::StatusOr<OptimizerState> Read(const OptionalNames& names) && {
    const JobLayout& layout = job_->layout;
    request_.set_state(true);
    for (const std::string& name : names ? *names : AllNames()) {
      if (places_.contains(name)) continue;
      if (!layout.Has(name)) return layout.FindTensor(name).status();
      PARAMD_RETURN_IF_ERROR(
          Within(Quote(name), layout.FindTensor(name).ok() ? AddTensor(name) : AddTable(name)));
    }
    client::StoredScan scan(job_, request_);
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
    state_.schedules = job_->outline.schedules();
    return std::move(state_);
  }

 private:
  std::vector<std::string> AllNames() const {
    const v1::JobSpec& spec = job_->layout.spec();
    std::vector<std::string> names;
    for (const std::string& name : job_->tensor_names) {
      if (!spec.tensors(*job_->layout.FindTensor(name)).buffer()) names.push_back(name);
    }
    for (const v1::TableSpec& table : spec.tables()) names.push_back(table.name());
    return names;
  }

  absl::Status AddTensor(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, job_->layout.FindTensor(name));
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, outlined_.SlotsOfTensor(index));
    places_[name] = state_.tensors.size();
    TensorState& tensor = state_.tensors.emplace_back(TensorState{name});
    for (const v1::StateOutline::Slot& slot : slots->slots()) {
      const Shape shape = client::SlotShape(slot, job_->layout.spec().tensors(index));
      tensor.slots.push_back({slot.name(), shape, std::vector<float>(ElementCount(shape))});
    }
    request_.add_tensors(name);
    return absl::OkStatus();
  }

  absl::Status AddTable(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, job_->layout.FindTable(name));
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, outlined_.SlotsOfTable(index));
    const v1::TableSpec& spec = job_->layout.spec().tables(index);
    places_[name] = state_.tables.size();
    TableState& table = state_.tables.emplace_back(TableState{name});
    for (const v1::StateOutline::Slot& slot : slots->slots()) {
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
    tensor->updates = piece.updates();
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
    if (are_candidates) return client::AppendCounts(rows, *table->candidates);
    PARAMD_RETURN_IF_ERROR(client::AppendCounts(rows, table->rows));
    PARAMD_ASSIGN_OR_RETURN(const int index, job_->layout.FindTable(rows.table()));
    const int64_t dim = job_->layout.spec().tables(index).dim();
    const auto width_of = [&](const Slot& slot) { return slot.shape.size() == 1 ? 1 : dim; };
    int64_t width = dim;
    for (const Slot& slot : table->slots) width += width_of(slot);
    std::vector<float> images;
    client::AppendItems(rows.data(), images);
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
  const client::Outlined outlined_;
  v1::ReadCheckpointRequest request_;
  OptimizerState state_;
  // In the state's tensors or tables.
  absl::flat_hash_map<std::string, size_t> places_;
};

absl::StatusOr<std::string> InitOfTable(const JobLayout& layout, const std::string& name) {
  PARAMD_ASSIGN_OR_RETURN(const int table, layout.FindTable(name));
  ConfigMap map;
  WriteInitializer(EffectiveInitializer(layout.spec().tables(table), layout.spec().seed()), map);
  return ConfigToJson(map);
}

}  // namespace

absl::StatusOr<OptimizerState> Job::ReadOptimizerState(const OptionalNames& names) const {
  const client::Cluster& cluster = *session_->cluster;
  PARAMD_ASSIGN_OR_RETURN(auto request, session_->NewRequest<v1::OpenSnapshotRequest>());
  request.set_state(true);
  if (names) request.mutable_only()->mutable_names()->Add(names->begin(), names->end());
  OptimizerState state;
  const auto read = [&](const std::shared_ptr<const StoredJob>& snapshot) {
    PARAMD_ASSIGN_OR_RETURN(state, StateReader(snapshot).Read(names));
    return absl::OkStatus();
  };
  const auto no_room = [](const absl::Status& cause) {
    return Within("optimizer state is read from a copy of one step", cause);
  };
  PARAMD_RETURN_IF_ERROR(session_->RetryRead(cluster.Deadline(), [&] {
    return StoredJob::WithSnapshot(session_->cluster, request, read, no_room);
  }));
  return state;
}

absl::StatusOr<OptimizerState> CheckpointReader::ReadOptimizerState(
    const OptionalNames& names) const {
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const StoredJob> job, job_->WithOutline());
  return StateReader(job).Read(names);
}

absl::StatusOr<std::string> Job::Initializer(const std::string& table) const {
  PARAMD_RETURN_IF_ERROR(session_->Refresh().status());
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session_->LayoutWith({}));
  return InitOfTable(*layout, table);
}

absl::StatusOr<std::string> CheckpointReader::Initializer(const std::string& table) const {
  return InitOfTable(job_->layout, table);
}

absl::Status InitialRows(const std::string& init, int64_t dim, std::span<const int64_t> ids,
                         std::span<float> rows) {
  v1::TableSpec table;
  PARAMD_ASSIGN_OR_RETURN(*table.mutable_init(), client::ParseInit(init));
  if (!table.init().has_key() && !table.init().has_zeros()) {
    return Invalid("the init needs its 'key', which a job or a checkpoint gives");
  }
  if (dim < 1 || dim > kMaxDim || rows.size() != ids.size() * dim) {
    return Invalid("'dim' must be in [1, %d], with so many values for each id", kMaxDim);
  }
  const RowInitializer initializer(table, 0);
  for (size_t i = 0; i < ids.size(); ++i) initializer.Fill(ids[i], rows.subspan(i * dim, dim));
  return absl::OkStatus();
}

}  // namespace paramd
