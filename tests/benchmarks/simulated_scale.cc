// Runs real nodes on the simulation's network, in one thread, and prints as JSON how many
// microseconds of CPU a commit costs shard 0 and each other shard. No socket is in that.
//
//   simulated_scale SHARDS WORKERS

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/hash.h"
#include "common/base/lock_checks.h"
#include "spdlog/spdlog.h"
#include "tests/simulation/network.h"
#include "tests/simulation/virtual_executor.h"
#include "tests/support/model_client.h"

namespace paramd::server::simulation {
namespace {

constexpr int kCommits = 3000;
constexpr int64_t kMemoryBytes = int64_t{1} << 30;

// One row on each shard.
Values PushToAll(int shards) {
  Values values;
  std::vector<bool> has_row(shards);
  for (int64_t id = 0; std::ssize(values.tables["t"]) < shards; ++id) {
    const int shard = ShardOfRow(id, shards);
    if (!has_row[shard]) values.tables["t"][id] = {1};
    has_row[shard] = true;
  }
  return values;
}

class ScaleRun {
 public:
  ScaleRun(int shards, int workers)
      : network_(world_, shards, /*partitions=*/0, {}), push_(PushToAll(shards)), spent_(shards) {
    world_.EndFaults();
    for (int shard = 0; shard < shards; ++shard) StartShard(shard);
    for (int worker = 0; worker < workers; ++worker) Detach(Work());
  }

  void MeasureAndPrint(int workers) {
    // Until all workers are under way.
    RunUntil(workers);
    std::ranges::fill(spent_, Span());
    const int64_t before = commits_;
    RunUntil(before + kCommits);
    const auto each = [&](Span time) {
      return std::chrono::duration<double, std::micro>(time).count() /
             static_cast<double>(commits_ - before);
    };
    const Span others = std::accumulate(spent_.begin() + 1, spent_.end(), Span());
    std::printf("{\"leader\": %.2f, \"other\": %.2f}\n", each(spent_[0]),
                each(others) / static_cast<double>(std::max<size_t>(spent_.size() - 1, 1)));
    std::fflush(stdout);
  }

 private:
  using Stopwatch = std::chrono::steady_clock;
  using Span = Stopwatch::duration;

  void StartShard(int shard) {
    const std::string name = absl::StrCat("shard", shard);
    VirtualExecutor& executor = executors_.emplace_back(world_, name, VirtualExecutor::Paces());
    executor.SetAfterWork([this, shard] { spent_[shard] += Stopwatch::now() - event_began_; });
    Network::Port& port = network_.AddPort(name, shard);
    NodeProcess& process =
        processes_.emplace_back(NodeProcess::Options{.shard = shard,
                                                     .executor = &executor,
                                                     .dialer = &port,
                                                     .memory_limit_bytes = kMemoryBytes,
                                                     .seed = world_.random().Next()});
    Require(process.Start());
    port.Listen(&process);
  }

  Task<> Work() {
    const Call call(clients_);
    // So that the shards have found each other.
    Require(co_await call.Sleep(absl::Seconds(1)));
    ModelClient client(network_.AddPort("worker"), call, absl::Minutes(1));
    v1::OpenJobRequest open;
    open.set_job("job");
    *open.mutable_spec() = MakeSpec(R"({"optimizer": "sgd", "tables": {"t": {"dim": 1}}})", {});
    Require(co_await client.Open(open));
    for (const v1::WriteHeader header;; ++commits_) {
      Require((co_await client.Write(push_, header)).status());
    }
  }

  void RunUntil(int64_t commits) {
    while (commits_ < commits) {
      event_began_ = Stopwatch::now();
      if (!world_.RunNext()) Require(absl::InternalError("nothing is left to happen"));
    }
  }

  static void Require(const absl::Status& status) {
    if (status.ok()) return;
    std::fprintf(stderr, "%s\n", status.ToString().c_str());
    std::_Exit(EXIT_FAILURE);
  }

  World world_{/*seed=*/1, /*traces=*/false};
  Network network_;
  VirtualExecutor clients_{world_, "workers", {}};
  std::deque<VirtualExecutor> executors_;
  std::deque<NodeProcess> processes_;
  const Values push_;
  int64_t commits_ = 0;
  Stopwatch::time_point event_began_;
  // By shard.
  std::vector<Span> spent_;
};

}  // namespace
}  // namespace paramd::server::simulation

int main(int count, char** arguments) {
  int shards = 0;
  int workers = 0;
  if (count != 3 || !absl::SimpleAtoi(arguments[1], &shards) || shards < 1 ||
      !absl::SimpleAtoi(arguments[2], &workers) || workers < 1) {
    std::fputs("usage: simulated_scale SHARDS WORKERS\n", stderr);
    return EXIT_FAILURE;
  }
  paramd::SkipLockOrderChecks();
  spdlog::set_level(spdlog::level::err);
  paramd::server::simulation::ScaleRun run(shards, workers);
  run.MeasureAndPrint(workers);
  // Its tasks are still waiting, so it cannot be destroyed.
  std::_Exit(EXIT_SUCCESS);
}
