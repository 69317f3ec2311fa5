#include "server/config/job_config.h"

#include <algorithm>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/job_layout.h"
#include "common/form/row_initializer.h"
#include "google/protobuf/util/message_differencer.h"
#include "re2/re2.h"
#include "server/config/names.h"
#include "server/config/policies.h"

namespace paramd::server {
namespace {

// A regular expression that remembers whether it has matched.
class Pattern {
 public:
  static absl::StatusOr<Pattern> Compile(const std::string& text, const std::string& where) {
    Pattern pattern;
    pattern.expression_ = std::make_unique<RE2>(text, RE2::Quiet);
    if (pattern.expression_->ok()) return pattern;
    return Invalid("%s: %s is not a valid RE2 pattern: %s", where, Quote(text),
                   Quote(pattern.expression_->error()));
  }

  bool Matches(const std::string& name) {
    const bool matches = RE2::PartialMatch(name, *expression_);
    used_ |= matches;
    return matches;
  }
  bool used() const { return used_; }
  const std::string& text() const { return expression_->pattern(); }

 private:
  std::unique_ptr<RE2> expression_;
  bool used_ = false;
};

// Gives each name its group and optimizer.
class Grouping {
 public:
  static absl::StatusOr<Grouping> Compile(const JobConfig& config) {
    Grouping grouping(config);
    for (const v1::Group& group : config.canonical.groups()) {
      PARAMD_ASSIGN_OR_RETURN(grouping.matches_.emplace_back(),
                              Pattern::Compile(group.match(), "group " + Quote(group.name())));
    }
    for (const GroupConfig& group : config.groups) {
      std::vector<Pattern>& patterns = grouping.exclusions_.emplace_back();
      for (const std::string& text : group.optimizer.decay_exclusions) {
        PARAMD_ASSIGN_OR_RETURN(patterns.emplace_back(),
                                Pattern::Compile(text, "exclude_from_weight_decay"));
      }
    }
    return grouping;
  }

  absl::StatusOr<Training> Place(const std::string& name) {
    Training training;
    for (size_t i = 0; i < matches_.size() && training.group == 0; ++i) {
      if (matches_[i].Matches(name)) training.group = static_cast<int>(i) + 1;
    }
    const GroupConfig& group = config_.groups[training.group];
    if (group.optimizer.type.empty()) {
      return Invalid("%s is in the group %s, whose optimizer has no 'type'", Quote(name),
                     Quote(group.name));
    }
    bool excluded = false;
    for (Pattern& pattern : exclusions_[training.group]) excluded |= pattern.Matches(name);
    training.optimizer =
        (excluded ? group.optimizer.optimizer_without_decay : group.optimizer.optimizer).get();
    return training;
  }

  // Warnings rather than errors, because the names may be added later.
  void ReportUnused(std::vector<std::string>& warnings) const {
    for (size_t i = 0; i < matches_.size(); ++i) {
      if (matches_[i].used()) continue;
      warnings.push_back(absl::StrCat("the pattern ", Quote(matches_[i].text()), " of group ",
                                      Quote(config_.groups[i + 1].name),
                                      " matches nothing that an earlier group has not taken"));
    }
    // Groups inherit exclusions, so one counts as used if any group uses it.
    absl::flat_hash_set<std::string> settled;
    for (const bool used : {true, false}) {
      for (const std::vector<Pattern>& patterns : exclusions_) {
        for (const Pattern& pattern : patterns) {
          if (pattern.used() != used || !settled.insert(pattern.text()).second || used) continue;
          warnings.push_back(absl::StrCat("the pattern ", Quote(pattern.text()),
                                          " in exclude_from_weight_decay matches nothing"));
        }
      }
    }
  }

 private:
  explicit Grouping(const JobConfig& config) : config_(config) {}

  const JobConfig& config_;
  std::vector<Pattern> matches_;
  std::vector<std::vector<Pattern>> exclusions_;
};

absl::Status CheckTensor(const v1::TensorSpec& tensor) {
  const std::span<const int64_t> shape = ShapeOf(tensor);
  if (shape.size() > kMaxRank) return Invalid("%d axes are more than %d", shape.size(), kMaxRank);
  PARAMD_ASSIGN_OR_RETURN(const Dtype* type, FindDtype(tensor.dtype()));
  if (!tensor.buffer() && !type->is_float32()) {
    return Invalid("only a buffer can be %s; trained tensors are float32", type->name);
  }
  // Empty axes are passed over, so that no partial product can overflow either.
  int64_t elements = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) return Invalid("the shape %s has a negative size", FormatShape(shape));
    if (extent > kMaxTensorElements / elements) {
      return Invalid("the shape %s has more than 2^44 elements", FormatShape(shape));
    }
    elements *= std::max<int64_t>(extent, 1);
  }
  return absl::OkStatus();
}

absl::Status CompleteTable(v1::TableSpec& table) {
  if (table.dim() < 1 || table.dim() > kMaxDim) {
    return Invalid("'dim' must be in [1, %d], but is %d", kMaxDim, table.dim());
  }
  for (const auto& [key, value] : {std::pair("rows", table.rows()),
                                   {"max_idle_steps", table.max_idle_steps()},
                                   {"max_rows", table.max_rows()},
                                   {"max_bytes", table.max_bytes()},
                                   {"cache_bytes", table.cache_bytes()}}) {
    if (value < 0) return Invalid("'%s' must be at least 0, but is %d", key, value);
  }
  if (table.dtype() == "float32") table.clear_dtype();
  if (!table.dtype().empty() && table.dtype() != "bfloat16" && table.dtype() != "float16") {
    return Invalid("'dtype' must be 'float32', 'bfloat16' or 'float16', but is %s",
                   Quote(table.dtype()));
  }
  if (table.admit_after() == 0) table.set_admit_after(1);
  if (table.admit_after() < 1 || table.admit_after() > kMaxAdmissionSteps) {
    return Invalid("'admit_after' must be in [1, %d], but is %d", kMaxAdmissionSteps,
                   table.admit_after());
  }
  v1::Initializer& init = *table.mutable_init();
  if (init.kind_case() == v1::Initializer::KIND_NOT_SET) {
    init.mutable_uniform()->set_low(-0.05);
    init.mutable_uniform()->set_high(0.05);
  }
  return CheckInitializer(init);
}

// Reads the optimizer and schedule of a JobSpec or Group, and leaves them canonical there.
template <class Owner>
absl::Status AddGroup(GroupConfig group, Owner& owner, const ConfigMap& inherited_keys,
                      const kernels::Backend& backend, JobConfig& config) {
  const std::string prefix = config.groups.empty() ? "" : "group " + Quote(group.name) + ": ";
  PARAMD_ASSIGN_OR_RETURN(group.optimizer, ReadOptimizer(owner.optimizer(), inherited_keys,
                                                         prefix + "optimizer", backend));
  PARAMD_ASSIGN_OR_RETURN(group.schedule, ReadSchedule(owner.schedule(), prefix + "schedule"));
  *owner.mutable_optimizer() = group.optimizer.canonical;
  *owner.mutable_schedule() = group.schedule.canonical;
  config.warnings.insert(config.warnings.end(), group.schedule.warnings.begin(),
                         group.schedule.warnings.end());
  config.groups.push_back(std::move(group));
  return absl::OkStatus();
}

absl::Status ReadGroups(const kernels::Backend& backend, JobConfig& config) {
  v1::JobSpec& spec = config.canonical;
  if (spec.groups_size() >= static_cast<int>(kMaxGroups)) {
    return Invalid("%d groups and the default one are more than %d", spec.groups_size(),
                   kMaxGroups);
  }
  // Groups that cover everything need no default optimizer.
  if (spec.groups_size() > 0 && spec.optimizer().fields().empty()) {
    (*spec.mutable_optimizer()->mutable_fields())["lr"].set_number_value(0);
  }
  PARAMD_RETURN_IF_ERROR(AddGroup({.name = kDefaultGroup}, spec, ConfigMap(), backend, config));
  for (v1::Group& group : *spec.mutable_groups()) {
    PARAMD_RETURN_IF_ERROR(CheckLabel("group", group.name()));
    if (std::any_of(config.groups.begin(), config.groups.end(),
                    [&](const GroupConfig& other) { return other.name == group.name(); })) {
      return Invalid("two groups are called %s", Quote(group.name()));
    }
    if (!group.has_schedule()) *group.mutable_schedule() = spec.schedule();
    const bool stands_alone = ConfigReader(group.optimizer(), "").Has("type");
    PARAMD_RETURN_IF_ERROR(AddGroup({.name = group.name(), .frozen = group.frozen()}, group,
                                    stands_alone ? ConfigMap() : spec.optimizer(), backend,
                                    config));
  }
  return absl::OkStatus();
}

absl::Status ReadParameters(JobConfig& config) {
  v1::JobSpec& spec = config.canonical;
  const size_t count = spec.tensors().size() + spec.tables().size();
  if (count > kMaxTensorsAndTables) {
    return Invalid("%d tensors and tables are more than %d", count, kMaxTensorsAndTables);
  }
  PARAMD_ASSIGN_OR_RETURN(Grouping grouping, Grouping::Compile(config));
  absl::flat_hash_set<std::string> names;
  const auto claim = [&](const std::string& name) {
    if (!names.insert(name).second) return Invalid("the name %s is used twice", Quote(name));
    return CheckParameterName(name);
  };
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    PARAMD_RETURN_IF_ERROR(claim(tensor.name()));
    PARAMD_RETURN_IF_ERROR(Within("tensor " + Quote(tensor.name()), CheckTensor(tensor)));
    Training& training = config.tensors.emplace_back();
    if (tensor.buffer()) continue;
    PARAMD_ASSIGN_OR_RETURN(training, grouping.Place(tensor.name()));
  }
  for (v1::TableSpec& table : *spec.mutable_tables()) {
    PARAMD_RETURN_IF_ERROR(claim(table.name()));
    PARAMD_RETURN_IF_ERROR(Within("table " + Quote(table.name()), CompleteTable(table)));
    PARAMD_ASSIGN_OR_RETURN(config.tables.emplace_back(), grouping.Place(table.name()));
  }
  if (count > 0) grouping.ReportUnused(config.warnings);
  return absl::OkStatus();
}

}  // namespace

bool GroupConfig::HasRatesOf(const GroupConfig& other) const {
  return optimizer.base_rate == other.optimizer.base_rate &&
         google::protobuf::util::MessageDifferencer::Equals(schedule.canonical,
                                                            other.schedule.canonical);
}

absl::StatusOr<JobConfig> JobConfig::Read(const v1::JobSpec& spec,
                                          const kernels::Backend& backend) {
  JobConfig config;
  config.canonical = spec;
  config.canonical.DiscardUnknownFields();
  if (config.canonical.ByteSizeLong() != spec.ByteSizeLong()) {
    return Invalid("the spec has fields that this server (%s) does not know", PARAMD_VERSION);
  }
  PARAMD_RETURN_IF_ERROR(CompletePolicies(config.canonical));
  PARAMD_RETURN_IF_ERROR(ReadGroups(backend, config));
  PARAMD_RETURN_IF_ERROR(ReadParameters(config));
  if (const size_t bytes = config.canonical.ByteSizeLong(); bytes > kMaxSpecBytes) {
    return Invalid("the job's names and settings take %s; the limit is %s",
                   FormatBytes(static_cast<int64_t>(bytes)), FormatBytes(kMaxSpecBytes));
  }
  return config;
}

std::vector<std::string> JobConfig::WarningsAt(int64_t step) const {
  constexpr size_t kMaxWarnings = 32;
  std::vector<std::string> all = warnings;
  for (const GroupConfig& group : groups) {
    const Schedule& schedule = *group.schedule.schedule;
    if (!schedule.runs_out || step < *schedule.runs_out) continue;
    all.push_back(absl::StrFormat(
        "the schedule of group %s ran out at step %d; the job is at step %d, where its rate is %g",
        Quote(group.name), *schedule.runs_out, step,
        schedule.rate(group.optimizer.base_rate, step)));
  }
  all.resize(std::min(all.size(), kMaxWarnings));
  return all;
}

absl::Status JobConfig::CheckHasAverage() const {
  if (std::any_of(groups.begin(), groups.end(), [](const GroupConfig& group) {
        return group.optimizer.optimizer && group.optimizer.optimizer->traits().has_average;
      })) {
    return absl::OkStatus();
  }
  return Forbidden("the job keeps no average; create it with 'average': 'ema' in its optimizer");
}

absl::StatusOr<int> JobConfig::FindGroup(const std::string& name) const {
  std::vector<std::string> names;
  for (const GroupConfig& group : groups) {
    if (group.name == name) return static_cast<int>(names.size());
    names.push_back(group.name);
  }
  return Invalid("unknown group %s%s", Quote(name), Suggest(name, names));
}

}  // namespace paramd::server
