#include "server/config/spec_changes.h"

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/job_form.h"
#include "common/form/job_layout.h"
#include "server/config/buffer_changes.h"
#include "server/config/state_schema.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxDifferencesShown = 8;

// Each setting's value by its path, such as "optimizer.lr".
using Settings = std::map<std::string, std::string>;

void Flatten(const ConfigValue& value, const std::string& path, Settings& settings) {
  if (value.has_struct_value()) {
    for (const auto& [key, item] : value.struct_value().fields()) {
      Flatten(item, path.empty() ? key : absl::StrCat(path, ".", key), settings);
    }
  } else if (value.has_list_value()) {
    for (int i = 0; i < value.list_value().values_size(); ++i) {
      Flatten(value.list_value().values(i), absl::StrCat(path, "[", i, "]"), settings);
    }
  } else if (value.kind_case() == ConfigValue::kStringValue) {
    // Whole, so that long patterns are not taken for equal.
    settings[path] = value.string_value();
  } else if (value.kind_case() == ConfigValue::kNumberValue && value.number_value() == 0) {
    // Stored files lose the sign of a zero.
    settings[path] = FormatNumber(0);
  } else {
    settings[path] = DescribeValue(value);
  }
}

Settings SettingsOf(const v1::JobSpec& spec) {
  ConfigValue form;
  *form.mutable_struct_value() = WriteJobForm(spec);
  Settings settings;
  Flatten(form, "", settings);
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    settings[(tensor.buffer() ? "buffers." : "dense.") + tensor.name()] = DescribeForm(tensor);
  }
  return settings;
}

// Appends the specs whose names are new, and overwrites the others.
template <class Specs>
void Overlay(const Specs& given, Specs& specs) {
  absl::flat_hash_map<std::string, int> existing;
  for (int i = 0; i < specs.size(); ++i) existing[specs[i].name()] = i;
  for (const auto& spec : given) {
    const auto found = existing.find(spec.name());
    (found == existing.end() ? *specs.Add() : specs[found->second]) = spec;
  }
}

absl::Status CheckSameState(const OptimizerConfig& before, const OptimizerConfig& after) {
  if (before.type.empty()) return absl::OkStatus();
  if (before.type != after.type) {
    return Forbidden("a job cannot change its optimizer from %s to %s", Quote(before.type),
                     Quote(after.type));
  }
  const auto average = [](const OptimizerConfig& config) {
    return config.canonical.fields().at("average").string_value();
  };
  if (average(before) != average(after)) {
    return Forbidden("a job cannot change 'average' from %s to %s", Quote(average(before)),
                     Quote(average(after)));
  }
  const int slots_before = before.optimizer->traits().state_slots;
  const int slots_after = after.optimizer->traits().state_slots;
  if (slots_before != slots_after) {
    return Forbidden(
        "the change needs %d values of state for each weight, but the job keeps %d; a key such as "
        "momentum or amsgrad must be on, or off, from the job's start",
        slots_after, slots_before);
  }
  const v1::StateSchema::Slots kept = SlotsOf(before);
  const v1::StateSchema::Slots needed = SlotsOf(after);
  for (int i = 0; i < kept.slots_size(); ++i) {
    if (kept.slots(i).name() == needed.slots(i).name()) continue;
    return Forbidden(
        "the change needs the state %s, but the job keeps %s; 'centered', 'variant' and "
        "'multiply_linear_by_lr' must stay as they were at the job's start",
        Quote(needed.slots(i).name()), Quote(kept.slots(i).name()));
  }
  return absl::OkStatus();
}

}  // namespace

std::string DescribeDifferences(const v1::JobSpec& job, const v1::JobSpec& given,
                                const char* job_is, const char* given_is) {
  std::map<std::string, std::pair<std::optional<std::string>, std::optional<std::string>>> both;
  for (auto& [path, value] : SettingsOf(job)) both[path].first = std::move(value);
  for (auto& [path, value] : SettingsOf(given)) both[path].second = std::move(value);

  // Another type brings other keys with it, which would only bury the cause.
  std::vector<std::string> retyped;
  for (const auto& [path, values] : both) {
    if (path.ends_with(".type") && values.first != values.second) {
      retyped.push_back(path.substr(0, path.size() - 4));
    }
  }
  const auto show = [](const std::optional<std::string>& value) {
    if (!value) return std::string("absent");
    const std::string quoted = Quote(*value);
    return quoted.substr(1, quoted.size() - 2);
  };
  std::vector<std::string> lines;
  for (const auto& [path, values] : both) {
    if (values.first == values.second) continue;
    const bool follows_from_type =
        std::any_of(retyped.begin(), retyped.end(), [&key = path](const std::string& prefix) {
          return key.starts_with(prefix) && key != prefix + "type";
        });
    if (follows_from_type) continue;
    lines.push_back(absl::StrCat(show(path), " is ", show(values.first), " ", job_is, " but ",
                                 show(values.second), " ", given_is));
  }
  if (const size_t count = lines.size(); count > kMaxDifferencesShown) {
    lines.resize(kMaxDifferencesShown);
    lines.push_back(absl::StrCat("and ", count - kMaxDifferencesShown, " more"));
  }
  return absl::StrJoin(lines, "; ");
}

absl::StatusOr<JobConfig> Extended(const JobConfig& config, const v1::ExtendJobRequest& request,
                                   const kernels::Backend& backend) {
  v1::JobSpec spec = config.canonical;
  Overlay(
      request.has_initial_values() ? KeepingBuffers(request.tensors(), spec) : request.tensors(),
      *spec.mutable_tensors());
  Overlay(request.tables(), *spec.mutable_tables());
  PARAMD_ASSIGN_OR_RETURN(JobConfig extended,
                          JobConfig::Read(WithInitsOf(spec, config.canonical), backend));

  v1::JobSpec kept = extended.canonical;
  const auto truncate = [](auto& specs, int size) {
    specs.DeleteSubrange(size, specs.size() - size);
  };
  truncate(*kept.mutable_tensors(), config.canonical.tensors_size());
  truncate(*kept.mutable_tables(), config.canonical.tables_size());
  if (const std::string changes = DescribeDifferences(config.canonical, kept); !changes.empty()) {
    return Forbidden("tensors and tables that exist cannot change: %s", changes);
  }
  return extended;
}

absl::StatusOr<JobConfig> Reconfigured(const JobConfig& config,
                                       const v1::ConfigureGroupRequest& request,
                                       const kernels::Backend& backend) {
  if (request.group().empty() && config.groups.size() > 1) {
    return Invalid("the job has %d groups, so name the one to change ('%s' is the default one)",
                   config.groups.size(), kDefaultGroup);
  }
  PARAMD_ASSIGN_OR_RETURN(
      const int index, config.FindGroup(request.group().empty() ? kDefaultGroup : request.group()));
  const OptimizerConfig& before = config.groups[index].optimizer;
  PARAMD_ASSIGN_OR_RETURN(
      const OptimizerConfig after,
      ReadOptimizer(request.optimizer(), before.canonical, "optimizer", backend));
  PARAMD_RETURN_IF_ERROR(CheckSameState(before, after));

  v1::JobSpec spec = config.canonical;
  const auto change = [&](auto& owner) {
    *owner.mutable_optimizer() = after.canonical;
    if (request.has_schedule()) *owner.mutable_schedule() = request.schedule();
  };
  if (index == 0) {
    if (request.frozen()) {
      return Invalid("the default group cannot be frozen; put its tensors in a named group");
    }
    change(spec);
  } else {
    v1::Group& group = *spec.mutable_groups(index - 1);
    if (request.has_frozen()) group.set_frozen(request.frozen());
    change(group);
  }
  return JobConfig::Read(spec, backend);
}

v1::JobSpec WithInitsOf(v1::JobSpec given, const v1::JobSpec& job) {
  absl::flat_hash_map<std::string, const v1::Initializer*> inits;
  for (const v1::TableSpec& table : job.tables()) inits[table.name()] = &table.init();
  for (v1::TableSpec& table : *given.mutable_tables()) {
    const auto found = inits.find(table.name());
    if (found == inits.end()) continue;
    v1::Initializer& init = *table.mutable_init();
    init.clear_key();
    if (found->second->has_key()) init.set_key(found->second->key());
    if (found->second->loaded()) init = *found->second;
  }
  return given;
}

v1::JobSpec Inheriting(const v1::JobSpec& given, const v1::JobSpec& other) {
  v1::JobSpec spec = other;
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::JobSpec::GetReflection()->ListFields(given, &fields);
  for (const auto* field : fields) v1::JobSpec::GetReflection()->ClearField(&spec, field);
  spec.MergeFrom(given);
  return spec;
}

absl::Status CheckSameStorage(const JobConfig& stored, const JobConfig& config) {
  const auto structure = [](const JobConfig& of) {
    v1::JobSpec spec;
    *spec.mutable_tensors() = of.canonical.tensors();
    *spec.mutable_tables() = of.canonical.tables();
    for (v1::TableSpec& table : *spec.mutable_tables()) {
      table.clear_admit_after();
      table.clear_max_idle_steps();
      table.clear_max_rows();
      table.clear_max_bytes();
      table.clear_cache_bytes();
      table.clear_dtype();
    }
    return spec;
  };
  const std::string differences =
      DescribeDifferences(structure(stored), structure(config), "in the checkpoint");
  if (!differences.empty()) return Forbidden("%s", differences);

  const auto optimizers = [](const JobConfig& of) {
    std::map<std::string, const OptimizerConfig*> by_name;
    const auto add = [&](const auto& specs, const std::vector<Training>& trainings) {
      for (int i = 0; i < specs.size(); ++i) {
        if (trainings[i].optimizer == nullptr) continue;
        by_name[specs[i].name()] = &of.groups[trainings[i].group].optimizer;
      }
    };
    add(of.canonical.tensors(), of.tensors);
    add(of.canonical.tables(), of.tables);
    return by_name;
  };
  const auto before = optimizers(stored);
  for (const auto& [name, after] : optimizers(config)) {
    PARAMD_RETURN_IF_ERROR(Within(Quote(name), CheckSameState(*before.at(name), *after)));
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
