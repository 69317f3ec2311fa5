#include "proto/job_form.h"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd {
namespace {

// A type's name alone may stand for {"type": name}.
std::optional<ConfigMap> FindTyped(ConfigReader& reader, std::string_view key) {
  const ConfigValue* value = reader.Find(key);
  if (value == nullptr) return std::nullopt;
  if (value->has_struct_value()) return value->struct_value();
  if (value->kind_case() != ConfigValue::kStringValue) {
    reader.Reject(key, "a map of keys to values, or the name of a type", *value);
  }
  ConfigMap map;
  (*map.mutable_fields())["type"] = *value;
  return map;
}

template <class Owner>
void ReadRules(ConfigReader& reader, Owner& owner) {
  reader.Alias("scheduler", "schedule");
  reader.Alias("lr_scheduler", "schedule");
  if (auto map = FindTyped(reader, "optimizer")) *owner.mutable_optimizer() = std::move(*map);
  if (auto map = FindTyped(reader, "schedule")) *owner.mutable_schedule() = std::move(*map);
}

absl::Status ReadMode(const ConfigMap& map, v1::Mode& mode) {
  ConfigReader reader(map, "mode");
  if (reader.Choice("type", {"async", "sync"}) == "sync") {
    mode.mutable_synchronous()->set_workers(
        static_cast<int>(reader.Integer("workers", std::nullopt, 1, kMaxWorkers)));
  } else if (reader.Has("workers")) {
    reader.Fail("'workers' needs the type 'sync'");
  }
  mode.set_accumulate(static_cast<int>(reader.Integer("accumulate", 1, 1, kMaxAccumulation)));
  return reader.Finish();
}

absl::Status ReadInitializer(const ConfigMap& map, const std::string& path, v1::Initializer& init) {
  ConfigReader reader(map, path);
  const std::string_view type = reader.Choice("type", {"uniform", "normal", "zeros"});
  if (type == "uniform") {
    reader.Alias("minval", "low");
    reader.Alias("maxval", "high");
    init.mutable_uniform()->set_low(reader.Number("low", -0.05));
    init.mutable_uniform()->set_high(reader.Number("high", 0.05));
  } else if (type == "normal") {
    reader.Alias("stddev", "std");
    init.mutable_normal()->set_mean(reader.Number("mean", 0));
    init.mutable_normal()->set_std(reader.Number("std", 1));
  } else {
    init.mutable_zeros();
  }
  return reader.Finish();
}

absl::Status ReadTable(const std::string& name, const ConfigValue& value, v1::TableSpec& table) {
  const std::string path = "table " + Quote(name);
  if (!value.has_struct_value()) {
    return Invalid(R"(%s must be a map such as {"dim": 64}, but is %s)", path,
                   DescribeValue(value));
  }
  ConfigReader reader(value.struct_value(), path);
  reader.Alias("embedding_dim", "dim");
  reader.Alias("num_embeddings", "rows");
  table.set_name(name);
  table.set_dim(reader.Integer("dim", std::nullopt, 1, kMaxDim));
  table.set_rows(reader.Integer("rows", 0, 0, std::numeric_limits<int64_t>::max()));
  if (const std::optional<ConfigMap> init = FindTyped(reader, "init")) {
    reader.Absorb(ReadInitializer(*init, path + " init", *table.mutable_init()));
  }
  return reader.Finish();
}

absl::Status ReadGroup(const ConfigValue& value, int index, v1::Group& group) {
  const std::string path = absl::StrCat("groups[", index, "]");
  if (!value.has_struct_value()) {
    return Invalid("%s must be a map, but is %s", path, DescribeValue(value));
  }
  ConfigReader reader(value.struct_value(), path);
  group.set_match(reader.Text("match", std::nullopt));
  group.set_name(reader.Text("name", absl::StrCat("group", index)));
  group.set_frozen(reader.Flag("frozen", false));
  ReadRules(reader, group);
  return reader.Finish();
}

uint64_t ReadSeed(ConfigReader& reader) {
  const ConfigValue* value = reader.Find("seed");
  if (value == nullptr) return 0;
  if (const std::optional<int64_t> seed = AsInteger(*value)) return static_cast<uint64_t>(*seed);
  uint64_t seed = 0;
  if (!absl::SimpleAtoi(value->string_value(), &seed)) {
    reader.Reject("seed", "a whole number of at most 64 bits", *value);
  }
  return seed;
}

ConfigValue& At(ConfigMap& map, const std::string& key) { return (*map.mutable_fields())[key]; }
ConfigMap& MapAt(ConfigMap& map, const std::string& key) {
  return *At(map, key).mutable_struct_value();
}

void WriteInteger(uint64_t integer, ConfigValue& value) {
  if (integer < kMaxStep) {
    value.set_number_value(static_cast<double>(integer));
  } else {
    value.set_string_value(absl::StrCat(integer));
  }
}

void WriteInitializer(const v1::Initializer& init, ConfigMap& map) {
  if (init.has_uniform()) {
    At(map, "type").set_string_value("uniform");
    At(map, "low").set_number_value(init.uniform().low());
    At(map, "high").set_number_value(init.uniform().high());
  } else if (init.has_normal()) {
    At(map, "type").set_string_value("normal");
    At(map, "mean").set_number_value(init.normal().mean());
    At(map, "std").set_number_value(init.normal().std());
  } else {
    At(map, "type").set_string_value("zeros");
  }
}

}  // namespace

absl::StatusOr<v1::JobSpec> ReadJobForm(const ConfigMap& form) {
  v1::JobSpec spec;
  ConfigReader reader(form, "configuration");
  ReadRules(reader, spec);
  if (const auto* groups = reader.FindList("groups", /*required=*/false)) {
    for (int i = 0; i < groups->values_size(); ++i) {
      reader.Absorb(ReadGroup(groups->values(i), i, *spec.add_groups()));
    }
  }
  if (const ConfigMap* tables = reader.FindMap("tables")) {
    std::vector<std::string> names;
    for (const auto& [name, value] : tables->fields()) names.push_back(name);
    std::sort(names.begin(), names.end());
    for (const std::string& name : names) {
      reader.Absorb(ReadTable(name, tables->fields().at(name), *spec.add_tables()));
    }
  }
  if (const std::optional<ConfigMap> mode = FindTyped(reader, "mode")) {
    reader.Absorb(ReadMode(*mode, *spec.mutable_mode()));
  }
  spec.set_seed(ReadSeed(reader));
  PARAMD_RETURN_IF_ERROR(reader.Finish());
  return spec;
}

ConfigMap WriteJobForm(const v1::JobSpec& spec) {
  ConfigMap form;
  MapAt(form, "optimizer") = spec.optimizer();
  MapAt(form, "schedule") = spec.schedule();
  WriteInteger(spec.seed(), At(form, "seed"));

  ConfigMap& mode = MapAt(form, "mode");
  At(mode, "type").set_string_value(spec.mode().has_synchronous() ? "sync" : "async");
  At(mode, "accumulate").set_number_value(spec.mode().accumulate());
  if (spec.mode().has_synchronous()) {
    At(mode, "workers").set_number_value(spec.mode().synchronous().workers());
  }

  auto& groups = *At(form, "groups").mutable_list_value();
  for (const v1::Group& group : spec.groups()) {
    ConfigMap& map = *groups.add_values()->mutable_struct_value();
    At(map, "name").set_string_value(group.name());
    At(map, "match").set_string_value(group.match());
    At(map, "frozen").set_bool_value(group.frozen());
    MapAt(map, "optimizer") = group.optimizer();
    MapAt(map, "schedule") = group.schedule();
  }

  ConfigMap& tables = MapAt(form, "tables");
  for (const v1::TableSpec& table : spec.tables()) {
    ConfigMap& map = MapAt(tables, table.name());
    WriteInteger(table.dim(), At(map, "dim"));
    WriteInteger(table.rows(), At(map, "rows"));
    WriteInitializer(table.init(), MapAt(map, "init"));
  }
  return form;
}

}  // namespace paramd
