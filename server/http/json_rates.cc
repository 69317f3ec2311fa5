#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/form/config_json.h"
#include "nlohmann/json.hpp"
#include "server/http/json_api.h"
#include "server/schedule/rate_history.h"

namespace paramd::server {
namespace {

// With a stride each takes the job's lock, which steps need too.
constexpr int64_t kMaxStridedRates = 10'000;

// The steps first, first + stride, and so on.
struct StepRange {
  explicit StepRange(ConfigReader& reader)
      : count(reader.Integer("count", 1, 1, kMaxRatesPerCall)),
        stride(reader.Integer("stride", 1, 1, kMaxStep)) {
    const bool has_step = reader.Has("step");
    const int64_t step = reader.Integer("step", 0, 0, kMaxStep);
    if (has_step) first = step;
  }

  absl::Status CheckEnd() const {
    if (count - 1 <= (kMaxStep - *first) / stride) return absl::OkStatus();
    return Invalid("steps must be in [0, 2^53], but %d steps %d apart from %d go further", count,
                   stride, *first);
  }
  int64_t at(int64_t i) const { return *first + i * stride; }

  int64_t count;
  int64_t stride;
  std::optional<int64_t> first;
};

absl::StatusOr<v1::Rates> SampleRates(const ShardJob& job, StepRange range,
                                      const std::string& group) {
  PARAMD_ASSIGN_OR_RETURN(v1::Rates rates,
                          job.Rates({range.first, range.stride == 1 ? range.count : 1, group}));
  if (range.stride == 1) return rates;
  range.first = rates.first_step();
  PARAMD_RETURN_IF_ERROR(range.CheckEnd());
  PARAMD_RETURN_IF_ERROR(CheckStepRange(0, range.count, rates.groups_size()));
  if (range.count > kMaxStridedRates) {
    return Invalid("with a stride, 'count' may be at most %d, but is %d", kMaxStridedRates,
                   range.count);
  }
  for (int64_t i = 1; i < range.count; ++i) {
    PARAMD_ASSIGN_OR_RETURN(const v1::Rates next, job.Rates({range.at(i), 1, group}));
    for (int g = 0; g < rates.groups_size(); ++g) {
      rates.mutable_groups(g)->add_rates(next.groups(g).rates(0));
      rates.mutable_groups(g)->set_provisional(next.groups(g).provisional());
    }
  }
  return rates;
}

// In a query it is JSON text.
absl::StatusOr<ScheduleConfig> ReadPreviewedSchedule(ConfigReader& reader) {
  const ConfigValue* value = reader.Find("schedule");
  if (value == nullptr || value->has_struct_value()) {
    return ReadSchedule(value != nullptr ? value->struct_value() : ConfigMap(), "schedule");
  }
  if (!value->has_string_value())
    return Invalid("'schedule' must be a JSON object, but is %s", DescribeValue(*value));
  const absl::StatusOr<ConfigMap> map = ParseConfigJson(value->string_value());
  return map.ok() ? ReadSchedule(*map, "schedule") : Within("schedule", map.status());
}

std::vector<double> ReadPreviewedMetrics(ConfigReader& reader) {
  std::vector<double> metrics;
  if (const auto* list = reader.FindList("metrics", /*required=*/false)) {
    for (const ConfigValue& value : list->values()) {
      const std::optional<double> metric = AsNumber(value);
      if (!metric) reader.Reject(absl::StrCat("metrics[", metrics.size(), "]"), "a number", value);
      metrics.push_back(metric.value_or(0));
    }
  }
  return metrics;
}

}  // namespace

absl::StatusOr<Json> GetRates(Server& server, const ApiRequest& request) {
  PARAMD_ASSIGN_OR_RETURN(const ConfigMap parameters, request.Parameters());
  ConfigReader reader(parameters, "request");
  const StepRange range(reader);
  const std::string group = reader.Text("group", "");
  PARAMD_RETURN_IF_ERROR(reader.Finish());
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<Replica> replica,
                          server.node().Route(std::nullopt));
  if (const ServedJobs* served = replica->served()) return served->Refuse("know schedules");
  PARAMD_ASSIGN_OR_RETURN(const auto job, replica->shard().Find(request.job, v1::Cursor()));
  PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, SampleRates(*job, range, group));

  Json json = {{"lr", rates.groups(0).rates(0)},
               {"step", rates.step()},
               {"first_step", rates.first_step()},
               {"stride", range.stride}};
  for (const v1::GroupRates& one : rates.groups()) {
    json["groups"][one.group()] = {{"rates", std::vector(one.rates().begin(), one.rates().end())},
                                   {"provisional", one.provisional()}};
  }
  return json;
}

absl::StatusOr<Json> GetPreview(Server& /*server*/, const ApiRequest& request) {
  PARAMD_ASSIGN_OR_RETURN(const ConfigMap parameters, request.Parameters());
  ConfigReader reader(parameters, "request");
  const absl::StatusOr<ScheduleConfig> config = ReadPreviewedSchedule(reader);
  const double base_rate = reader.Number("lr", 1);
  const std::vector<double> metrics = ReadPreviewedMetrics(reader);
  StepRange range(reader);
  range.first = range.first.value_or(0);
  PARAMD_RETURN_IF_ERROR(reader.Finish());
  PARAMD_RETURN_IF_ERROR(config.status());
  PARAMD_RETURN_IF_ERROR(range.CheckEnd());

  // A plateau moves only while there are metrics, so this is all of its history.
  PARAMD_ASSIGN_OR_RETURN(const std::vector<double> reported,
                          PreviewRates(*config, base_rate, 0, std::ssize(metrics) + 1, metrics));
  std::vector<double> rates(range.count);
  for (int64_t i = 0; i < range.count; ++i) {
    rates[i] = config->plateau ? reported[std::min<size_t>(range.at(i), metrics.size())]
                               : config->schedule->rate(base_rate, range.at(i));
  }
  const std::optional<int64_t>& runs_out = config->schedule->runs_out;
  return Json{{"first_step", *range.first},
              {"stride", range.stride},
              {"rates", rates},
              {"runs_out", runs_out ? Json(*runs_out) : Json()},
              {"schedule", Json::parse(ConfigToJson(config->canonical))},
              {"warnings", config->warnings}};
}

}  // namespace paramd::server
