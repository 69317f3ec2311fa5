#include "client/cpp/data/state_load.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "client/cpp/data/table_load.h"
#include "common/base/limits.h"

namespace paramd::client {
namespace {

// The write that loads the state of tensors, the step and the schedules. It borrows the state.
class StateWrite {
 public:
  StateWrite(const OptimizerState& state, bool dry_run) {
    if (state.step) {
      load().set_step(*state.step);
      load().set_schedules(state.schedules);
    }
    digest_.Add(load().SerializeAsString());
    load().set_dry_run(dry_run);
  }

  absl::Status Add(const TensorState& state, int tensor, const JobSchema& job) {
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, job.SlotsOfTensor(tensor));
    if (state.updates < 0 || state.updates > kMaxLoadedCount) {
      return Invalid("'updates' must be in [0, 2^52], but is %d", state.updates);
    }
    header_.add_tensors(state.name);
    digest_.Add(state.name).Add(state.updates);
    v1::StateLoad::TensorState& sent = *load().add_tensors();
    const bool resets = state.updates == 0 && state.slots.empty();
    sent.set_updates(state.updates);
    sent.set_reset(resets || load().dry_run());
    if (resets) return absl::OkStatus();

    PARAMD_ASSIGN_OR_RETURN(const auto matched, MatchSlots(*slots, NamesOf(state.slots)));
    sent.set_without_average(std::ssize(matched) < slots->slots_size());
    const v1::TensorSpec& spec = job.layout->spec().tensors(tensor);
    const int64_t row = RowElements(ShapeOf(spec));
    for (const auto& [schema, given] : matched) {
      const Slot& slot = state.slots[given];
      PARAMD_RETURN_IF_ERROR(CheckSlotShape(slot, SlotShape(*schema, spec)));
      PARAMD_RETURN_IF_ERROR(CheckSlotValues(*schema, slot.values));
      if (load().dry_run()) continue;
      digest_.Add(std::span(slot.values));
      if (!schema->per_row()) {
        dense_.push_back({state.name, slot.values});
      } else if (row > job.layout->blocks(tensor).block_elements()) {
        sent.mutable_wide_rows()->Add(slot.values.begin(), slot.values.end());
      } else {
        std::vector<float>& repeated = repeated_.emplace_back();
        for (const float value : slot.values) repeated.insert(repeated.end(), row, value);
        dense_.push_back({state.name, repeated});
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::WriteResult> Send(Session& session) {
    load().set_digest(digest_.value());
    return Write(session, session.writes.turns.Take(), {header_, dense_, {}, {}});
  }

 private:
  v1::StateLoad& load() { return *header_.mutable_assign()->mutable_load_state(); }

  v1::WriteHeader header_;
  Digest digest_;
  std::vector<DenseIn> dense_;
  std::deque<std::vector<float>> repeated_;
};

}  // namespace

absl::StatusOr<bool> LoadOptimizerState(Session& session, const OptimizerState& state,
                                        bool dry_run) {
  PARAMD_ASSIGN_OR_RETURN(const JobSchema job, JobSchema::Of(session));
  // By name, so that workers whose lists differ in their order make the same load.
  std::vector<const TensorState*> tensors;
  tensors.reserve(state.tensors.size());
  for (const TensorState& tensor : state.tensors) tensors.push_back(&tensor);
  std::ranges::sort(tensors, {}, &TensorState::name);
  StateWrite write(state, dry_run);
  for (const TensorState* tensor : tensors) {
    PARAMD_ASSIGN_OR_RETURN(const int index, job.layout->FindTensor(tensor->name));
    PARAMD_RETURN_IF_ERROR(Within("tensor " + Quote(tensor->name), write.Add(*tensor, index, job)));
  }
  std::deque<TableLoader> loaders;
  for (const TableState& table : state.tables) {
    PARAMD_ASSIGN_OR_RETURN(TableLoader loader, PrepareStateLoad(job, table.name, table));
    loaders.push_back(std::move(loader));
  }
  if (dry_run) loaders.clear();
  return RunLoads(session, loaders, [&] { return write.Send(session); });
}

}  // namespace paramd::client
