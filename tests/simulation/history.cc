#include "tests/simulation/history.h"

#include <memory>

#include "absl/strings/match.h"
#include "spdlog/details/null_mutex.h"
#include "spdlog/sinks/base_sink.h"
#include "spdlog/spdlog.h"
#include "tests/simulation/nemesis.h"

namespace paramd::server::simulation {
namespace {

constexpr absl::Duration kLongestTimeOfFaults = absl::Seconds(30);
// Less than the default step_timeout, so that what only that would end counts as hung.
constexpr absl::Duration kLongestWait = absl::Minutes(4);
constexpr int64_t kMostEvents = 1'000'000;

// Takes the servers' logs while it lives.
class LogCapture {
 public:
  explicit LogCapture(World& world) {
    const auto logger = std::make_shared<spdlog::logger>("", std::make_shared<Sink>(world));
    logger->set_level(world.traces() ? spdlog::level::debug : spdlog::level::err);
    spdlog::set_default_logger(logger);
  }
  LogCapture(const LogCapture&) = delete;
  ~LogCapture() { spdlog::set_default_logger(before_); }

 private:
  class Sink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
   public:
    explicit Sink(World& world) : world_(world) {}

   private:
    void sink_it_(const spdlog::details::log_msg& line) override {
      const std::string text(line.payload.begin(), line.payload.end());
      world_.Trace("logs: %s", text);
      // A recovery would hide why a job has failed on a shard, and only its disk is a good reason.
      const bool blames_disk = absl::StrContains(text, Disk::kFolder);
      if (absl::StartsWith(text, "a background task has failed") ||
          (absl::StrContains(text, "it failed on") && !blames_disk)) {
        world_.Require(Broken(kNoInternalError, "%s", text));
      }
    }
    void flush_() override {}

    World& world_;
  };

  const std::shared_ptr<spdlog::logger> before_ = spdlog::default_logger();
};

std::deque<JobChecker> CheckersFor(World& world, const Plan& plan) {
  std::deque<JobChecker> checkers;
  for (const JobPlan& job : plan.jobs) checkers.emplace_back(world, job);
  return checkers;
}

class History {
 public:
  History(uint64_t seed, bool traces)
      : world_(seed, traces),
        plan_(seed < kFirstSeedWithReplicas ? Plan::Draw(world_.random())
                                            : Plan::DrawWithReplicas(world_.random())) {
    world_.Trace("%s", plan_.Describe());
    world_.SetAfterEvent([this] { nemesis_.AfterEvent(); });
  }

  Report Run() {
    const LogCapture logs(world_);
    world_.Require(RunAllPhases());
    return {world_.verdict(), world_.hash(), world_.events_run(), world_.counts()};
  }

 private:
  absl::Status RunAllPhases() {
    const absl::Time end_of_faults =
        world_.now() + kLongestTimeOfFaults * (plan_.heals_between_faults ? 2 : 1);
    world_.At(end_of_faults, [] {});
    PARAMD_RETURN_IF_ERROR(RunUntil(
        "the faults", [&] { return workers_.HaveSentAll() || world_.now() >= end_of_faults; }));
    world_.EndFaults();
    PARAMD_RETURN_IF_ERROR(RunUntil("a removal", [&] { return workers_.HaveRemovedJobs(); }));
    PARAMD_RETURN_IF_ERROR(Settle());
    workers_.AskToFinish();
    if (cluster_.KnowsOfLoss()) return EndInLoss();
    PARAMD_RETURN_IF_ERROR(RunUntil("the workers", [&] { return workers_.HaveFinished(); }));
    PARAMD_RETURN_IF_ERROR(
        RunUntil("staged parts to be freed", [&] { return !cluster_.HasStagedWrites(); }));

    if (plan_.ends_with_power_cut) {
      for (int shard = 0; shard < plan_.nodes; ++shard) cluster_.CutPower(shard);
      PARAMD_RETURN_IF_ERROR(Settle());
    }
    Detach(Audit());
    PARAMD_RETURN_IF_ERROR(RunUntil("the audit", [&] { return is_audited_; }));
    if (!RunUntil("memory", [&] { return cluster_.UsedMemoryBytes() == 0; }).ok()) {
      return Broken(kBoundedMemory, "%d bytes are still in use without a job",
                    cluster_.UsedMemoryBytes());
    }
    return Close();
  }

  // The workers go on trying, and the checkers would object to a new job under an old name.
  absl::Status EndInLoss() {
    if (plan_.heals_between_faults)
      return Broken(kAcknowledgedStays, "one lost disk has lost a partition");
    world_.Count("losses of a last copy");
    const auto acknowledged = [&] { return Counts(world_.counts())["acknowledged pushes"]; };
    const int64_t before = acknowledged();
    const absl::Time until = world_.now() + absl::Seconds(10);
    PARAMD_RETURN_IF_ERROR(RunUntil("the workers to try", [&] { return world_.now() >= until; }));
    if (acknowledged() > before)
      return Broken(kAcknowledgedStays, "a job goes on without a partition");
    workers_.GiveUp();
    PARAMD_RETURN_IF_ERROR(RunUntil("the workers", [&] { return workers_.HaveFinished(); }));
    return Close();
  }

  absl::Status Close() {
    cluster_.Close();
    PARAMD_RETURN_IF_ERROR(RunUntil("the nodes to stop", [&] { return cluster_.HasEnded(); }));
    // What is left of the nodes' work must not need them.
    while (world_.RunNext()) {
    }
    return absl::OkStatus();
  }

  Task<> Audit() {
    co_await workers_.AuditAndDelete();
    is_audited_ = true;
  }

  absl::Status Settle() {
    return RunUntil("the shards to join", [&] {
      return world_.now() >= network_.quiet_at() && (cluster_.IsWhole() || cluster_.KnowsOfLoss());
    });
  }

  absl::Status RunUntil(const char* awaited, absl::FunctionRef<bool()> is_over) {
    world_.Trace("== the history waits for %s", awaited);
    const absl::Time deadline = world_.now() + kLongestWait;
    while (world_.verdict().ok() && !is_over()) {
      if (world_.now() > deadline || world_.events_run() > kMostEvents || !world_.RunNext()) {
        return Broken(kNothingHangs, "the history waits in vain for %s", awaited);
      }
    }
    return world_.verdict();
  }

  World world_;
  const Plan plan_;
  std::deque<JobChecker> checkers_ = CheckersFor(world_, plan_);
  Network network_{world_, plan_.nodes, plan_.is_mapped() ? plan_.shards : 0, plan_.network};
  Cluster cluster_{world_, plan_, network_, checkers_};
  Workers workers_{world_, plan_, network_, checkers_};
  Nemesis nemesis_{world_, plan_, network_, cluster_, workers_};
  bool is_audited_ = false;
};

}  // namespace

Report RunHistory(uint64_t seed, bool traces) {
  auto history = std::make_unique<History>(seed, traces);
  Report report = history->Run();
  if (!report.verdict.ok()) {
    // Its tasks are still waiting, so it cannot be destroyed.
    static auto& failed = *new std::vector<std::unique_ptr<History>>;
    failed.push_back(std::move(history));
  }
  return report;
}

}  // namespace paramd::server::simulation
