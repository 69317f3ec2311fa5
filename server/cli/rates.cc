#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/config_json.h"
#include "proto/job_form.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/cli/commands.h"
#include "server/config/job_config.h"
#include "server/schedule/rate_history.h"

namespace paramd::cli {
namespace {

// Columns are separated by tabs, for people and for `cut` alike.
void Print(const Rates& rates, bool json, bool with_heading) {
  if (json) {
    nlohmann::ordered_json out = {{"step", rates.step}, {"first_step", rates.first_step}};
    for (const GroupRates& group : rates.groups) {
      out["groups"][group.group] = {{"rates", group.rates}, {"provisional", group.provisional}};
    }
    std::cout << out << std::endl;
    return;
  }
  if (with_heading) {
    std::cout << "step";
    for (const GroupRates& group : rates.groups) std::cout << '\t' << group.group;
    std::cout << '\n';
  }
  for (size_t i = 0; i < rates.groups.front().rates.size(); ++i) {
    std::cout << rates.first_step + static_cast<int64_t>(i);
    for (const GroupRates& group : rates.groups) std::cout << '\t' << FormatNumber(group.rates[i]);
    std::cout << '\n';
  }
  std::cout.flush();
  for (const GroupRates& group : rates.groups) {
    if (!group.provisional) continue;
    std::cerr << "paramd: metrics may still lower the rates of " << Quote(group.group) << '\n';
  }
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  if (std::filesystem::is_directory(path)) return Invalid("it is a folder, not a file");
  const std::ifstream file(path, std::ios::binary);
  if (!file) return absl::NotFoundError(std::strerror(errno));
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

// With the validator and the evaluator that a server uses.
absl::StatusOr<Rates> EvaluateFile(const std::string& path, const RateQuery& query) {
  PARAMD_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  PARAMD_ASSIGN_OR_RETURN(const ConfigMap form, ParseConfigJson(text));
  PARAMD_ASSIGN_OR_RETURN(const v1::JobSpec spec, ReadJobForm(form));
  PARAMD_ASSIGN_OR_RETURN(const server::JobConfig config,
                          server::JobConfig::Read(spec, *kernels::CpuBackends().front()));
  if (!query.group.empty()) PARAMD_RETURN_IF_ERROR(config.FindGroup(query.group).status());

  Rates rates{.first_step = query.step.value_or(0)};
  for (const server::GroupConfig& group : config.groups) {
    // Not the warnings about patterns, since the file does not name the dense tensors.
    for (const std::string& warning : group.schedule.warnings) {
      std::cerr << "paramd: " << warning << '\n';
    }
    if (!query.group.empty() && query.group != group.name) continue;
    PARAMD_ASSIGN_OR_RETURN(std::vector<double> values,
                            server::PreviewRates(group.schedule, group.optimizer.base_rate,
                                                 rates.first_step, query.count, {}));
    const bool provisional = group.schedule.plateau && rates.first_step + query.count > 1;
    rates.groups.push_back({group.name, std::move(values), provisional});
  }
  return rates;
}

absl::StatusOr<Job> Observe(const ClientFlags& flags) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  PARAMD_ASSIGN_OR_RETURN(const std::string job, flags.ChooseJob(client));
  return client.OpenJob(job, {.role = Role::kObserver});
}

absl::Status Watch(const Job& job, const std::string& group, bool json) {
  PARAMD_RETURN_IF_ERROR(job.LearningRates({.group = group}).status());
  RateWatcher watcher = job.WatchLearningRate();
  for (bool first = true;; first = false) {
    PARAMD_ASSIGN_OR_RETURN(Rates rates, watcher.Next());
    std::erase_if(rates.groups,
                  [&](const GroupRates& one) { return !group.empty() && one.group != group; });
    Print(rates, json, first);
  }
}

}  // namespace

absl::Status PrintRates(const ClientFlags& flags, const RateFlags& rate_flags) {
  absl::StatusOr<Rates> rates;
  if (!rate_flags.config_file.empty()) {
    rates = EvaluateFile(rate_flags.config_file, rate_flags.query);
    PARAMD_RETURN_IF_ERROR(Within(Quote(rate_flags.config_file), rates.status()));
  } else {
    PARAMD_ASSIGN_OR_RETURN(const Job job, Observe(flags));
    if (rate_flags.watch) return Watch(job, rate_flags.query.group, flags.json);
    PARAMD_ASSIGN_OR_RETURN(rates, job.LearningRates(rate_flags.query));
  }
  Print(*rates, flags.json, /*with_heading=*/true);
  return absl::OkStatus();
}

}  // namespace paramd::cli
