#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"
#include "server/cli/commands.h"
#include "server/cli/map_report.h"
#include "server/cli/table.h"

namespace paramd::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kNotableDiskWait = 0.1;

std::string WithCommas(int64_t number) {
  std::string text = absl::StrCat(number);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string HexId(const WorkerStatus& worker) { return absl::StrFormat("%016x", worker.id); }
const char* RoleOf(const WorkerStatus& worker) { return worker.observer ? "observer" : "worker"; }

struct Totals {
  explicit Totals(const JobStatus& job) {
    const auto add = [this](const auto& holdings) {
      for (const auto& one : holdings) {
        parameters += one.parameters;
        memory_bytes += one.memory_bytes;
      }
    };
    add(job.tensors);
    add(job.tables);
  }

  int64_t parameters = 0;
  int64_t memory_bytes = 0;
};

Json ToJson(const JobStatus& job) {
  const Totals totals(job);
  Json json = {{"name", job.name},
               {"step", job.rates.step},
               {"rates", Json::object()},
               {"parameters", totals.parameters},
               {"memory_bytes", totals.memory_bytes},
               {"tensors", Json::array()},
               {"tables", Json::array()},
               {"workers", Json::array()},
               {"metrics", job.metrics},
               {"faults", job.faults},
               {"disk_wait", job.disk_wait},
               {"config", Json::parse(job.config)}};
  if (job.lag_seconds) json["lag_seconds"] = *job.lag_seconds;
  for (const GroupRates& group : job.rates.groups) json["rates"][group.group] = group.rates.front();
  for (const TensorStatus& tensor : job.tensors) {
    json["tensors"].push_back({{"name", tensor.name},
                               {"shape", tensor.shape},
                               {"buffer", tensor.buffer},
                               {"dtype", tensor.dtype},
                               {"group", tensor.group},
                               {"parameters", tensor.parameters},
                               {"memory_bytes", tensor.memory_bytes},
                               {"awaits_values", tensor.awaits_values}});
  }
  for (const TableStatus& table : job.tables) {
    json["tables"].push_back({{"name", table.name},
                              {"dim", table.dim},
                              {"rows", table.rows},
                              {"candidates", table.candidates},
                              {"evicted_rows", table.evicted_rows},
                              {"disk_rows", table.disk_rows},
                              {"group", table.group},
                              {"parameters", table.parameters},
                              {"memory_bytes", table.memory_bytes}});
  }
  for (const WorkerStatus& worker : job.workers) {
    json["workers"].push_back({{"id", HexId(worker)},
                               {"rank", worker.rank ? Json(*worker.rank) : Json()},
                               {"role", RoleOf(worker)},
                               {"pushes", worker.pushes},
                               {"idle_seconds", worker.idle_seconds}});
  }
  return json;
}

void PrintJson(const std::vector<ShardStatus>& shards, const std::optional<MapReport>& map,
               const std::vector<JobStatus>& jobs) {
  Json json = {{"shards", Json::array()}, {"jobs", Json::array()}};
  if (map) json["map"] = map->json;
  for (const ShardStatus& shard : shards) {
    json["shards"].push_back({{"address", shard.address},
                              {"version", shard.version},
                              {"instruction_set", shard.instruction_set},
                              {"threads", shard.threads},
                              {"memory_used_bytes", shard.memory_used_bytes},
                              {"memory_limit_bytes", shard.memory_limit_bytes}});
  }
  for (const JobStatus& job : jobs) json["jobs"].push_back(ToJson(job));
  std::cout << json.dump(2) << '\n';
}

void PrintShards(const std::vector<ShardStatus>& shards) {
  TableRows rows = {{"SHARD", "ADDRESS", "VERSION", "COMPUTES WITH", "THREADS", "MEMORY"}};
  for (const ShardStatus& shard : shards) {
    rows.push_back({absl::StrCat(rows.size() - 1), shard.address, shard.version,
                    shard.instruction_set, absl::StrCat(shard.threads),
                    absl::StrCat(FormatBytes(shard.memory_used_bytes), " of ",
                                 FormatBytes(shard.memory_limit_bytes))});
  }
  PrintTable(rows, "", std::cout);
}

TableRows GroupRows(const JobStatus& job, const Json& config) {
  TableRows rows = {{"GROUP", "OPTIMIZER", "SCHEDULE", "RATE"}};
  for (size_t i = 0; i < job.rates.groups.size(); ++i) {
    const Json& group = i == 0 ? config : config["groups"][i - 1];
    rows.push_back({job.rates.groups[i].group,
                    group.value("frozen", false) ? "frozen" : group["optimizer"].value("type", "-"),
                    group["schedule"].value("type", "-"),
                    absl::StrFormat("%g", job.rates.groups[i].rates.front())});
  }
  return rows;
}

TableRows ParameterRows(const JobStatus& job) {
  TableRows rows = {{"NAME", "KIND", "SHAPE", "GROUP", "PARAMETERS", "MEMORY"}};
  for (const TensorStatus& tensor : job.tensors) {
    rows.push_back({tensor.name,
                    absl::StrCat(tensor.buffer ? tensor.dtype + " buffer" : "tensor",
                                 tensor.awaits_values ? " (awaits values)" : ""),
                    FormatShape(tensor.shape), tensor.buffer ? "-" : tensor.group,
                    WithCommas(tensor.parameters), FormatBytes(tensor.memory_bytes)});
  }
  for (const TableStatus& table : job.tables) {
    rows.push_back({table.name, "table", FormatShape(Shape{table.rows, table.dim}), table.group,
                    WithCommas(table.parameters), FormatBytes(table.memory_bytes)});
  }
  return rows;
}

void PrintJob(const JobStatus& job) {
  const Json config = Json::parse(job.config);
  const Json& mode = config["mode"];
  const Totals totals(job);
  std::cout << "\njob " << job.name << ": step " << job.rates.step << ", "
            << mode.value("type", "");
  if (mode.contains("workers")) std::cout << " with " << Count(mode["workers"], "worker");
  if (mode["accumulate"] > 1) std::cout << ", accumulating " << mode["accumulate"];
  std::cout << ", " << WithCommas(totals.parameters) << " parameters, "
            << FormatBytes(totals.memory_bytes) << '\n';
  if (job.lag_seconds) {
    std::cout << absl::StrFormat("  this is a read-only follower, with a lag of %.1f s\n",
                                 *job.lag_seconds);
  }
  for (const std::string& fault : job.faults) std::cout << "  FAULT: " << fault << '\n';
  if (job.disk_wait >= kNotableDiskWait) {
    std::cout << absl::StrFormat("  waits for the disk of its log %.0f%% of the time\n",
                                 100 * job.disk_wait);
  }

  TableRows turnover = {{"TABLE", "ROWS", "CANDIDATES", "EVICTED", "ON DISK"}};
  for (const TableStatus& table : job.tables) {
    if (table.candidates == 0 && table.evicted_rows == 0 && table.disk_rows == 0) continue;
    turnover.push_back({table.name, WithCommas(table.rows), WithCommas(table.candidates),
                        WithCommas(table.evicted_rows), WithCommas(table.disk_rows)});
  }
  TableRows workers = {{"WORKER", "ROLE", "RANK", "PUSHES", "IDLE"}};
  for (const WorkerStatus& worker : job.workers) {
    workers.push_back({HexId(worker), RoleOf(worker),
                       worker.rank ? absl::StrCat(*worker.rank) : "-", WithCommas(worker.pushes),
                       absl::StrFormat("%.1f s", worker.idle_seconds)});
  }
  TableRows metrics = {{"METRIC", "LAST"}};
  for (const auto& [name, value] : job.metrics) metrics.push_back({name, absl::StrCat(value)});
  for (const TableRows& rows :
       {GroupRows(job, config), ParameterRows(job), turnover, workers, metrics}) {
    PrintTable(rows, "  ", std::cout);
  }
}

}  // namespace

absl::Status PrintStatus(const ClientFlags& flags) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  PARAMD_ASSIGN_OR_RETURN(const auto cluster, ConnectToCluster(flags));
  std::optional<MapReport> map;
  if (cluster->is_mapped()) {
    PARAMD_ASSIGN_OR_RETURN(map, ReportMap(*cluster));
  }
  PARAMD_ASSIGN_OR_RETURN(const std::vector<ShardStatus> shards,
                          map ? map->nodes : client.DescribeShards());
  const auto listed = flags.job.empty() ? client.ListJobs() : std::vector{flags.job};
  // The map shows why nobody leads, and one job that is lost must not hide the others.
  if (!map) PARAMD_RETURN_IF_ERROR(listed.status());
  absl::Status first_failure = listed.status();
  const std::vector<std::string> names = listed.value_or(std::vector<std::string>());
  std::vector<JobStatus> jobs;
  for (const std::string& name : names) {
    absl::StatusOr<JobStatus> job = client.DescribeJob(name);
    if (!flags.job.empty() || !absl::IsNotFound(job.status())) first_failure.Update(job.status());
    if (!job.ok()) continue;
    if (!job->faults.empty())
      first_failure.Update(Forbidden("job %s: %s", Quote(name), job->faults.front()));
    jobs.push_back(*std::move(job));
  }

  if (flags.json) {
    PrintJson(shards, map, jobs);
  } else {
    map ? PrintMap(*map) : PrintShards(shards);
    if (listed.ok() && names.empty()) std::cout << "\nno jobs\n";
    for (const JobStatus& job : jobs) PrintJob(job);
  }
  return first_failure;
}

}  // namespace paramd::cli
