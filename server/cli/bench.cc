#include "server/cli/bench.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <future>
#include <iostream>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "nlohmann/json.hpp"

namespace paramd::cli {
namespace {

constexpr int64_t kUsualDenseBytes = int64_t{16} << 20;
// They fault in the buffers, and open the connections' windows.
constexpr int kWarmUpSteps = 3;
constexpr char kBenchTable[] = "table";

std::atomic<bool> bench_interrupted = false;

// What all workers share, and none changes.
struct BenchPlan {
  BenchPlan(const BenchFlags& flags, std::string job_name) : load(flags), job(std::move(job_name)) {
    parameters = load.dense_bytes.value_or(load.rows > 0 ? 0 : kUsualDenseBytes) / 4;
    rows_a_step = load.rows > 0 ? load.batch : 0;
    gradient.resize(std::max(parameters, rows_a_step * load.dim));
    std::minstd_rand random;
    std::uniform_real_distribution<float> small(-0.01F, 0.01F);
    for (float& value : gradient) value = small(random);
    for (int64_t i = 0, first = 0; i < load.tensors && parameters > 0; ++i) {
      const int64_t size = (parameters - first) / (load.tensors - i);
      dense.push_back({absl::StrCat("tensor.", i), std::span(gradient).subspan(first, size)});
      first += size;
    }
  }

  absl::StatusOr<JobOptions> Options() const {
    nlohmann::json config = {{"optimizer", load.optimizer},
                             {"durability", load.log ? "log" : "checkpoint"},
                             {"checkpoints", {{"every_seconds", 0}}}};
    if (load.optimizer.starts_with('{')) {
      PARAMD_ASSIGN_OR_RETURN(const std::string keys, NormalizeJson(load.optimizer));
      config["optimizer"] = nlohmann::json::parse(keys);
    }
    if (load.sync) config["mode"] = {{"type", "sync"}, {"workers", load.workers}};
    if (load.rows > 0) config["tables"][kBenchTable] = {{"dim", load.dim}};
    JobOptions options{config.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)};
    for (const DenseIn& tensor : dense) {
      options.dense.push_back({tensor.name, {std::ssize(tensor.values)}});
    }
    if (load.wire == "bfloat16") options.push_type = options.pull_type = WireType::kBfloat16;
    if (load.wire == "float16") options.push_type = options.pull_type = WireType::kFloat16;
    return options;
  }

  // Of weights and gradients, in both directions.
  int64_t BytesAStep() const {
    return (parameters + rows_a_step * load.dim) * (load.wire == "float32" ? 4 : 2) *
           (load.push_only ? 1 : 2);
  }

  const BenchFlags& load;
  const std::string job;
  int64_t parameters;
  int64_t rows_a_step;
  std::vector<float> gradient;
  std::vector<DenseIn> dense;
};

// A table that is still growing would time the making of rows.
absl::Status FillTable(const BenchPlan& plan, const Job& job) {
  std::vector<int64_t> ids;
  for (int64_t first = 0; first < plan.load.rows; first += plan.rows_a_step) {
    ids.resize(std::min(plan.rows_a_step, plan.load.rows - first));
    std::iota(ids.begin(), ids.end(), first);
    const auto values = std::span(plan.gradient).first(ids.size() * plan.load.dim);
    PARAMD_RETURN_IF_ERROR(job.Assign({}, {{kBenchTable, ids, values}}).status());
    if (bench_interrupted) return absl::CancelledError("interrupted");
  }
  return absl::OkStatus();
}

struct BenchTimes {
  std::vector<absl::Duration> steps;
  double per_second = 0;
};

absl::StatusOr<BenchTimes> WorkUntilDone(const BenchPlan& plan, const Job& job, int rank) {
  std::vector<float> weights(plan.load.push_only ? 0 : plan.parameters);
  std::vector<DenseOut> out;
  for (size_t i = 0; i < plan.dense.size() && !weights.empty(); ++i) {
    const std::span<const float> values = plan.dense[i].values;
    out.push_back({plan.dense[i].name, std::span(weights).subspan(
                                           values.data() - plan.gradient.data(), values.size())});
  }
  std::vector<int64_t> ids(plan.rows_a_step);
  std::vector<int64_t> next_ids(ids.size());
  std::vector<float> rows(ids.size() * plan.load.dim);
  std::vector<RowsOut> lookup;
  if (!ids.empty() && !plan.load.push_only) lookup.push_back({kBenchTable, next_ids, rows});
  Gradient gradient{plan.dense};
  if (!ids.empty())
    gradient.sparse = {{kBenchTable, ids, std::span(plan.gradient).first(rows.size())}};

  std::mt19937_64 random(rank);
  BenchTimes times;
  absl::Time began = absl::Now();
  for (int64_t step = -kWarmUpSteps; !bench_interrupted; ++step) {
    std::ranges::copy(next_ids, ids.begin());
    for (int64_t& id : next_ids) id = static_cast<int64_t>(random() % plan.load.rows);
    const absl::Time before = absl::Now();
    if (step <= 0) began = before;
    if (before - began >= absl::Seconds(plan.load.seconds)) return times;
    PARAMD_RETURN_IF_ERROR(job.PushLookup(gradient, lookup, out).status());
    if (step < 0) continue;
    times.steps.push_back(absl::Now() - before);
    times.per_second = static_cast<double>(step + 1) / absl::ToDoubleSeconds(absl::Now() - began);
  }
  return absl::CancelledError("interrupted");
}

absl::StatusOr<BenchTimes> RunWorkers(const ClientFlags& flags, const BenchPlan& plan) {
  std::vector<Job> jobs;
  PARAMD_ASSIGN_OR_RETURN(const JobOptions options, plan.Options());
  for (int rank = 0; rank < plan.load.workers; ++rank) {
    // Connections of its own, as a worker's process would have.
    PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
    PARAMD_ASSIGN_OR_RETURN(Job job, client.OpenJob(plan.job, options));
    jobs.push_back(std::move(job));
  }
  PARAMD_RETURN_IF_ERROR(FillTable(plan, jobs.front()));
  std::vector<std::future<absl::StatusOr<BenchTimes>>> workers;
  workers.reserve(jobs.size());
  for (Job& job : jobs) {
    // The job goes with the thread's work, so that sync peers do not wait for one that is done.
    workers.push_back(std::async(std::launch::async, [&, rank = workers.size()] {
      return WorkUntilDone(plan, Job(std::move(job)), static_cast<int>(rank));
    }));
  }
  BenchTimes all;
  for (auto& worker : workers) {
    PARAMD_ASSIGN_OR_RETURN(const BenchTimes times, worker.get());
    all.steps.insert(all.steps.end(), times.steps.begin(), times.steps.end());
    all.per_second += times.per_second;
  }
  std::sort(all.steps.begin(), all.steps.end());
  return all;
}

void PrintBench(const BenchPlan& plan, const BenchTimes& times, size_t shards, bool as_json) {
  const auto milliseconds = [&](size_t percent) {
    return absl::ToDoubleMilliseconds(times.steps[(times.steps.size() - 1) * percent / 100]);
  };
  const double bytes_per_second = times.per_second * static_cast<double>(plan.BytesAStep());
  if (as_json) {
    const nlohmann::ordered_json report = {
        {"shards", shards},
        {"workers", plan.load.workers},
        {"parameters", plan.parameters},
        {"rows_per_push", plan.rows_a_step},
        {"pushes", times.steps.size()},
        {"pushes_per_second", times.per_second},
        {"bytes_per_second", bytes_per_second},
        {"latency_ms",
         {{"p50", milliseconds(50)}, {"p99", milliseconds(99)}, {"max", milliseconds(100)}}}};
    std::cout << report.dump(2) << '\n';
    return;
  }
  std::cout << absl::StrFormat(
      "%s on %s; a push has %s and %s\n"
      "throughput  %.1f pushes/s, %s/s\n"
      "latency     %.3f ms median, %.3f ms p99, %.3f ms at worst, of %d\n",
      Count(plan.load.workers, "worker"), Count(static_cast<int64_t>(shards), "shard"),
      Count(plan.parameters, "parameter"), Count(plan.rows_a_step, "row"), times.per_second,
      FormatBytes(static_cast<int64_t>(bytes_per_second)), milliseconds(50), milliseconds(99),
      milliseconds(100), times.steps.size());
}

}  // namespace

absl::Status RunBench(const ClientFlags& flags, const BenchFlags& load) {
  PARAMD_ASSIGN_OR_RETURN(const Client client, flags.Connect());
  PARAMD_ASSIGN_OR_RETURN(const std::vector<ShardStatus> shards, client.DescribeShards());
  // Before it is allocated here. Whether it fits beside other jobs is for the shards to say.
  int64_t limit = 0;
  for (const ShardStatus& shard : shards) limit += shard.memory_limit_bytes;
  if (std::max(load.dense_bytes.value_or(0), load.rows > 0 ? load.batch * load.dim * 4 : 0) >
      limit) {
    return Exhausted("one push would be larger than the cluster's memory, %s", FormatBytes(limit));
  }
  const BenchPlan plan(load, absl::StrFormat("bench-%08x", std::random_device()()));
  // The job is deleted all the same. A second signal ends the process.
  for (const int signal : {SIGINT, SIGTERM}) {
    std::signal(signal, [](int caught) {
      bench_interrupted = true;
      std::signal(caught, SIG_DFL);
    });
  }
  const absl::StatusOr<BenchTimes> times = RunWorkers(flags, plan);
  const absl::Status deleted = client.DeleteJob(plan.job);
  PARAMD_RETURN_IF_ERROR(times.status());
  PrintBench(plan, *times, shards.size(), flags.json);
  return Within("deleting job " + Quote(plan.job), deleted);
}

}  // namespace paramd::cli
