#include "server/config/state_schema.h"

#include <array>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace paramd::server {
namespace {

struct SlotNames {
  std::string_view type;
  // In the order of the rule's state. A slot for each row comes last.
  std::array<std::string_view, 4> names;
};

// Saved state is keyed by these, so they never change. They are PyTorch's, where it has the rule.
constexpr std::array<std::string_view, 4> kMoments = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
constexpr std::array kSlotNames = {
    SlotNames{"adabound", kMoments},
    SlotNames{"adagrad", {"sum"}},
    SlotNames{"adam", kMoments},
    SlotNames{"adamw", kMoments},
    SlotNames{"adan", {"exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad"}},
    SlotNames{"delayed_nesterov", {"momentum_buffer", "grad_sum"}},
    SlotNames{"ftrl", {"sum", "linear"}},
    SlotNames{"keras_sgd", {"velocity"}},
    SlotNames{"lamb", kMoments},
    SlotNames{"lion", {"exp_avg"}},
    SlotNames{"qhm", {"momentum_buffer"}},
    SlotNames{"rmsprop", {"square_avg", "momentum_buffer", "grad_avg"}},
    SlotNames{"rowwise_adagrad", {"sum"}},
    SlotNames{"sgd", {"momentum_buffer"}},
};

std::string SlotName(const OptimizerConfig& config, size_t slot) {
  // Where a key changes what a slot means it changes the name, so that the two are never mixed up.
  const auto& keys = config.canonical.fields();
  if (config.type == "rmsprop" && slot == 1) {
    if (keys.at("momentum").number_value() == 0) return "grad_avg";
    if (keys.at("variant").string_value() == "keras") return "momentum";
  }
  if (config.type == "ftrl" && slot == 1 && keys.at("multiply_linear_by_lr").bool_value()) {
    return "scaled_linear";
  }
  for (const SlotNames& rule : kSlotNames) {
    if (rule.type == config.type && slot < rule.names.size() && !rule.names[slot].empty()) {
      return std::string(rule.names[slot]);
    }
  }
  return absl::StrCat("slot_", slot);
}

}  // namespace

v1::StateSchema::Slots SlotsOf(const OptimizerConfig& config) {
  v1::StateSchema::Slots slots;
  if (config.optimizer == nullptr) return slots;
  const auto add = [&](const std::string& name, bool per_row) {
    v1::StateSchema::Slot& slot = *slots.add_slots();
    slot.set_name(name);
    slot.set_per_row(per_row);
    slot.set_squares(name == "sum" || name == "square_avg" || name.ends_with("_sq"));
  };
  const kernels::OptimizerTraits& traits = config.optimizer->traits();
  const int own = traits.state_slots - (traits.has_average ? 1 : 0);
  for (int slot = 0; slot < own; ++slot) add(SlotName(config, slot), false);
  if (traits.has_average) add("average", false);
  if (traits.norm_scope == kernels::NormScope::kRow) add(SlotName(config, own), true);
  return slots;
}

v1::StateSchema StateSchemaOf(const JobConfig& config) {
  v1::StateSchema schema;
  for (const GroupConfig& group : config.groups) *schema.add_groups() = SlotsOf(group.optimizer);
  for (const Training& tensor : config.tensors) {
    schema.add_tensor_groups(tensor.optimizer != nullptr ? tensor.group : -1);
  }
  for (const Training& table : config.tables) schema.add_table_groups(table.group);
  return schema;
}

}  // namespace paramd::server
