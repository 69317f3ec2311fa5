#include "server/shard/change_form.h"

#include <algorithm>
#include <cmath>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/config/state_schema.h"

namespace paramd::server {
namespace {

absl::Status CheckTensorState(const v1::StateLoad::TensorState& state, int tensor,
                              const Model& model) {
  if (model.layout.spec().tensors(tensor).buffer()) {
    return Invalid("it is a buffer, which has no optimizer state");
  }
  if (state.updates() < 0 || state.updates() > kMaxLoadedCount) {
    return Invalid("'updates' must be in [0, 2^52], but is %d", state.updates());
  }
  const DenseTensor::Geometry& geometry = model.tensors[tensor]->geometry();
  const int64_t wide = geometry.has_norm_state && !state.reset() ? geometry.SpanningNorms() : 0;
  if (state.wide_rows_size() != wide || !std::ranges::all_of(state.wide_rows(), [](float sum) {
        return std::isfinite(sum) && sum >= 0;
      })) {
    return Invalid("`wide_rows` must be %d finite values of at least 0", wide);
  }
  return absl::OkStatus();
}

absl::Status CheckStateLoad(const v1::WriteHeader& header, const Model& model) {
  const v1::StateLoad& load = header.assign().load_state();
  if (load.tensors_size() != header.tensors_size() || !header.row_counts().empty()) {
    return Invalid("a load of optimizer state describes each of its tensors, and has no rows");
  }
  for (int i = 0; i < load.tensors_size(); ++i) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor, model.layout.FindTensor(header.tensors(i)));
    PARAMD_RETURN_IF_ERROR(Within("tensor " + Quote(header.tensors(i)),
                                  CheckTensorState(load.tensors(i), tensor, model)));
  }
  return absl::OkStatus();
}

absl::Status CheckTableLoad(const v1::WriteHeader& header, const Model& model) {
  const v1::TableLoad& load = header.assign().load_table();
  PARAMD_ASSIGN_OR_RETURN(const int table, model.layout.FindTable(load.table()));
  const v1::TableLoad::Stage stage = load.stage();
  if (!v1::TableLoad::Stage_IsValid(stage)) {
    return Invalid("unknown stage %d", static_cast<int>(stage));
  }
  const bool has_rows =
      stage != v1::TableLoad::STAGE_UNSPECIFIED && stage != v1::TableLoad::STAGE_END;
  if (!header.tensors().empty() ||
      header.row_counts().size() != (has_rows ? header.row_counts().count(load.table()) : 0)) {
    return Invalid("a load of table %s carries only its rows, and none at its start or end",
                   Quote(load.table()));
  }
  if (load.state() && load.has_init()) return Invalid("an init is loaded with the weights");
  if (stage == v1::TableLoad::STAGE_CANDIDATES &&
      (!load.state() || model.tables[table]->candidates() == nullptr)) {
    return Invalid("candidates are optimizer state, of a table with 'admit_after'");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckChange(const v1::WriteHeader& header, const Model& model) {
  const v1::AssignOptions& assign = header.assign();
  if (assign.initial() || assign.more() || assign.delete_rows() || assign.declare()) {
    return Invalid("an edit or a load cannot bring initial values, delete rows or declare buffers");
  }
  if (assign.author().base_position() < 0 || assign.author().rows_base_position() < 0 ||
      assign.load_table().after_position() < 0) {
    return Invalid("a position is at least 0");
  }
  if (assign.has_load_state()) return CheckStateLoad(header, model);
  if (assign.has_load_table()) return CheckTableLoad(header, model);
  if (assign.edit().digests_size() == header.tensors_size()) return absl::OkStatus();
  return Invalid("an edit needs a digest for each of its tensors");
}

int CopiesSent(const v1::AssignOptions& assign, int place, int tensor, const Model& model) {
  if (!assign.has_load_state()) {
    return assign.edit().merge() && !model.layout.spec().tensors(tensor).buffer() ? 2 : 1;
  }
  const v1::StateLoad::TensorState& state = assign.load_state().tensors(place);
  const DenseTensor::Geometry& geometry = model.tensors[tensor]->geometry();
  if (state.reset()) return 0;
  return geometry.state_slots - (geometry.has_average && state.without_average() ? 1 : 0) +
         (geometry.has_norm_state && geometry.SpanningNorms() == 0 ? 1 : 0);
}

int64_t FloatsPerRow(const v1::AssignOptions& assign, int table, const Model& model) {
  const RowTable& rows = *model.tables[table];
  const auto dim = static_cast<int64_t>(rows.dim());
  if (assign.delete_rows()) return 0;
  if (!assign.has_load_table()) return assign.edit().merge() ? 2 * dim : dim;
  const v1::TableLoad& load = assign.load_table();
  if (load.stage() != v1::TableLoad::STAGE_ROWS) return 0;
  if (!load.state()) return dim;
  return static_cast<int64_t>(rows.format().Floats(RowView::kImage)) -
         (rows.format().has_average() && load.without_average() ? 2 * dim : dim);
}

std::vector<v1::StateSchema::Slot> SlotsSent(int group, bool without_average, const Model& model) {
  const v1::StateSchema::Slots all = SlotsOf(model.config.groups[group].optimizer);
  std::vector<v1::StateSchema::Slot> sent(all.slots().begin(), all.slots().end());
  if (without_average) std::erase_if(sent, [](const auto& one) { return one.name() == "average"; });
  return sent;
}

absl::Status CheckSquares(const v1::StateSchema::Slot& slot, std::span<const float> values) {
  if (!slot.squares()) return absl::OkStatus();
  const auto bad = std::ranges::find_if(values, [](float value) { return value < 0; });
  if (bad == values.end()) return absl::OkStatus();
  return Invalid("%s holds %s, but must be at least 0", Quote(slot.name()), FormatNumber(*bad));
}

bool RowsHaveCounts(const v1::AssignOptions& assign) {
  return assign.load_table().state() && assign.load_table().stage() != v1::TableLoad::STAGE_DROP;
}

}  // namespace paramd::server
