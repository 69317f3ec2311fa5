#include "server/cli/map_report.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/cli/table.h"
#include "server/http/json_map.h"

namespace paramd::cli {
namespace {

constexpr absl::Duration kNodeTimeout = absl::Seconds(1);
constexpr size_t kEventsShown = 8;

std::string DescribeCopy(const nlohmann::ordered_json& copy) {
  std::vector<std::string> notes;
  if (copy["state"] != "in sync") notes.push_back(copy["state"]);
  if (copy["lag_steps"] > 0) notes.push_back(Count(copy["lag_steps"], "step") + " behind");
  if (copy.contains("fault")) notes.push_back(copy["fault"]);
  const std::string address = copy["address"];
  return notes.empty() ? address : absl::StrCat(address, " (", absl::StrJoin(notes, ", "), ")");
}

}  // namespace

absl::StatusOr<std::shared_ptr<const client::Cluster>> ConnectToCluster(const ClientFlags& flags) {
  return client::Cluster::Connect(flags.address,
                                  {absl::Seconds(flags.timeout_seconds), {}, flags.credentials});
}

absl::StatusOr<MapReport> ReportMap(const client::Cluster& cluster) {
  const std::vector<const client::Link*> links = cluster.routes()->nodes;
  PARAMD_ASSIGN_OR_RETURN(const auto answers, cluster.AskNodes(links, absl::Now() + kNodeTimeout));
  MapReport report;
  const v1::GetClusterResponse* newest = nullptr;
  for (size_t i = 0; i < answers.size(); ++i) {
    if (!answers[i].ok()) continue;
    const v1::GetClusterResponse& answer = *answers[i];
    report.nodes.push_back({links[i]->address, answer.version(), answer.instruction_set(),
                            answer.threads(), answer.memory_used_bytes(),
                            answer.memory_limit_bytes()});
    if (newest == nullptr || answer.map().version() > newest->map().version()) newest = &answer;
  }
  if (newest == nullptr) return answers.front().status();
  report.map = newest->map();
  report.json = server::MapJson(*newest, answers);
  return report;
}

void PrintMap(const MapReport& report) {
  const nlohmann::ordered_json& map = report.json;
  TableRows nodes = {{"NODE", "STATE", "ZONE", "MACHINE", "VERSION", "COMPUTES WITH", "MEMORY"}};
  for (const auto& node : map["nodes"]) {
    auto& row = nodes.emplace_back();
    for (const char* key : {"address", "state", "zone", "machine"})
      row.push_back(node[key].get<std::string>().empty() ? "-" : node[key]);
    const auto found = std::ranges::find(report.nodes, row.front(), &ShardStatus::address);
    if (found == report.nodes.end() || node["state"] == "replaced") continue;
    row.insert(row.end(), {found->version, found->instruction_set,
                           FormatBytes(found->memory_used_bytes) + " of " +
                               FormatBytes(found->memory_limit_bytes)});
  }
  PrintTable(nodes, "", std::cout);

  TableRows partitions = {{"PARTITION", "COPIES", "PRIMARY", "STANDBYS"}};
  for (const auto& partition : map["partitions"]) {
    std::vector<std::string> copies;
    for (const auto& copy : partition["copies"]) copies.push_back(DescribeCopy(copy));
    partitions.push_back({partition["partition"].dump(),
                          partition["live_copies"].dump() + " of " + map["replicas"].dump(),
                          copies.front(), absl::StrJoin(copies.begin() + 1, copies.end(), ", ")});
  }
  std::cout << '\n';
  PrintTable(partitions, "", std::cout);

  std::cout << '\n' << Count(map["failovers"], "failover") << " so far\n";
  const auto& events = map["events"];
  for (size_t i = events.size() - std::min(events.size(), kEventsShown); i < events.size(); ++i) {
    std::cout << "  " << std::string(events[i]["time"]) << "  " << std::string(events[i]["text"])
              << '\n';
  }
  for (const auto& fault : map["faults"]) std::cout << "FAULT: " << std::string(fault) << '\n';
}

}  // namespace paramd::cli
