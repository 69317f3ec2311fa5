#include "server/config/optimizer_config.h"

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/schedule/rule_keys.h"

namespace paramd::server {
namespace {

constexpr char kExclusionsKey[] = "exclude_from_weight_decay";

// Turns what PyTorch and Keras call things into our keys.
void TranslateKeys(RuleKeys& keys, std::string_view type) {
  ConfigReader& reader = keys.reader();
  reader.Alias("learning_rate", "lr");
  reader.Alias("base_lr", "lr");
  reader.Alias("epsilon", "eps");
  if (type == "rmsprop") reader.Alias("rho", "alpha");

  if (const ConfigValue* betas = reader.FindUnlisted("betas")) {
    const int wanted = type == "adan" ? 3 : 2;
    if (betas->list_value().values_size() != wanted) {
      reader.Reject("betas", absl::StrCat("a list of ", wanted, " numbers"), *betas);
    } else {
      const google::protobuf::ListValue list = betas->list_value();
      for (int i = 0; i < wanted; ++i) {
        reader.Supply(absl::StrCat("beta", i + 1), "betas", list.values(i));
      }
    }
  }
  if (const ConfigValue* use_ema = reader.FindUnlisted("use_ema")) {
    const std::optional<bool> flag = AsFlag(*use_ema);
    if (!flag) reader.Reject("use_ema", "true or false", *use_ema);
    ConfigValue average;
    average.set_string_value(flag.value_or(false) ? "ema" : "none");
    reader.Supply("average", "use_ema", average);
  }

  // These choose among PyTorch's implementations of the same arithmetic.
  for (const char* key : {"foreach", "fused", "capturable", "differentiable"}) {
    reader.FindUnlisted(key);
  }
  keys.Tolerate("maximize", 0, "paramd always minimises; negate the loss");
  if (type == "adagrad") keys.Tolerate("lr_decay", 0, "paramd leaves that to the schedule");
}

absl::StatusOr<std::string> MatchType(const std::string& written, const std::string& path,
                                      const kernels::Backend& backend) {
  if (written.empty()) return written;
  std::vector<std::string> known;
  for (const std::string_view type : backend.OptimizerTypes()) {
    if (FoldSpelling(type) == FoldSpelling(written)) return std::string(type);
    known.emplace_back(type);
  }
  return Invalid("%s: unknown type %s%s", path, Quote(written), Suggest(written, known));
}

std::vector<std::string> ReadExclusions(ConfigReader& reader) {
  std::vector<std::string> patterns;
  if (const ConfigValue* value = reader.Find(kExclusionsKey)) {
    const auto add = [&](const ConfigValue& item) {
      if (item.kind_case() != ConfigValue::kStringValue) {
        reader.Reject(kExclusionsKey, "a list of patterns", item);
      }
      patterns.push_back(item.string_value());
    };
    if (!value->has_list_value()) add(*value);
    for (const ConfigValue& item : value->list_value().values()) add(item);
  }
  auto& recorded = *reader.Record(kExclusionsKey).mutable_list_value();
  for (const std::string& pattern : patterns) recorded.add_values()->set_string_value(pattern);
  return patterns;
}

std::unique_ptr<kernels::Optimizer> MakeWithoutDecay(const OptimizerConfig& config,
                                                     const kernels::Backend& backend) {
  ConfigMap map = config.canonical;
  (*map.mutable_fields())["weight_decay"].set_number_value(0);
  ConfigReader reader(map, "");
  RuleKeys keys(reader);
  return backend.MakeOptimizer(config.type, keys);
}

}  // namespace

absl::StatusOr<OptimizerConfig> ReadOptimizer(const ConfigMap& map, const ConfigMap& base,
                                              const std::string& path,
                                              const kernels::Backend& backend) {
  OptimizerConfig config;
  const std::string base_type = ConfigReader(base, path).Text("type", "");
  ConfigReader reader(map, path);
  RuleKeys keys(reader);
  const std::string written_type = reader.Text("type", base_type);
  PARAMD_RETURN_IF_ERROR(reader.fault());
  PARAMD_ASSIGN_OR_RETURN(config.type, MatchType(written_type, path, backend));

  TranslateKeys(keys, config.type);
  if (config.type == base_type) {
    for (const auto& [key, value] : base.fields()) {
      if (key != "type" && !reader.Has(key)) reader.Supply(key, key, value);
    }
  }

  if (config.type.empty()) {
    keys.Require(reader.Has("lr"),
                 "give its 'type', or just the base rate 'lr' if the job only serves a schedule");
    config.base_rate = keys.Number("lr", 0, kernels::Range::AtLeast(0));
    reader.canonical().mutable_fields()->erase("type");
  } else {
    reader.Record("type").set_string_value(config.type);
    config.optimizer = backend.MakeOptimizer(config.type, keys);
    config.base_rate = config.optimizer->traits().base_rate;
    config.decay_exclusions = ReadExclusions(reader);
  }
  if (config.base_rate > kMaxMagnitude) {
    reader.Reject("lr", "at most " + FormatNumber(kMaxMagnitude), reader.Record("lr"));
  }
  if (const absl::Status status = reader.Finish(); !status.ok()) {
    if (!config.type.empty() || !reader.fault().ok()) return status;
    return WithMessage(status,
                       absl::StrFormat("%s (the optimizer has no 'type')", status.message()));
  }
  config.canonical = std::move(reader.canonical());
  if (!config.decay_exclusions.empty()) {
    config.optimizer_without_decay = MakeWithoutDecay(config, backend);
  }
  return config;
}

}  // namespace paramd::server
