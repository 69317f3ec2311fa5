#include "tests/simulation/plan.h"

#include "absl/strings/str_cat.h"
#include "tests/simulation/gradients.h"

namespace paramd::server::simulation {
namespace {

using absl::Milliseconds;
using absl::Seconds;

template <class Kind>
std::vector<Kind> DrawSubset(Random& random) {
  const int one_in = random.Pick({1, 2, 4, 6});
  std::vector<Kind> kinds;
  for (int kind = 0; kind <= static_cast<int>(Kind::kLast); ++kind) {
    if (random.OneIn(one_in)) kinds.push_back(static_cast<Kind>(kind));
  }
  return kinds;
}

std::string DrawModeKeys(const JobPlan& job, Random& random) {
  std::string keys;
  const auto add = [&](const char* key, const auto& value) {
    absl::StrAppend(&keys, ", \"", key, "\": ", value);
  };
  if (!job.is_sync) {
    if (random.OneIn(4)) add("max_staleness", random.Between(0, 2));
    return keys;
  }
  add("workers", job.workers);
  add("start_timeout", random.Pick({0.5, 3.0}));
  if (random.OneIn(4)) add("quorum", random.Between(1, job.workers));
  if (random.OneIn(5)) add("round_timeout", random.Pick({0.002, 0.5}));
  if (random.OneIn(3)) add("deterministic", "true");
  return keys;
}

JobPlan DrawJob(std::string name, bool is_stored, Random& random) {
  using Removal = JobPlan::Removal;
  JobPlan job{.name = std::move(name)};
  job.has_log = is_stored && !random.OneIn(3);
  job.durability = job.has_log ? "log" : "checkpoint";
  job.is_sync = random.OneIn(2);
  job.accumulate = random.Pick({1, 1, 1, 2, 3});
  job.workers = random.Between(1, 3);
  job.mode_keys = DrawModeKeys(job, random);
  const int every_steps = is_stored ? random.Pick({0, 0, 0, 3, 7}) : 0;
  const double every_seconds = random.Pick({0.0, 0.0, 0.0, 2.0, 600.0});
  job.checkpoint_keys = absl::StrFormat(R"("every_steps": %d, "every_seconds": %g, "keep": %d)",
                                        every_steps, every_seconds, random.Between(1, 3));
  job.clips = random.OneIn(4);
  job.has_still_tensor = is_stored && random.OneIn(2);
  job.spills = is_stored && random.OneIn(3);
  job.evicts = random.OneIn(3);
  job.removal =
      random.OneIn(4) ? random.Pick({Removal::kDeletion, Removal::kReplacement}) : Removal::kNone;
  job.pushes_per_worker = random.Between(3, 10);
  job.gives_ranks = !random.OneIn(4);
  job.lease = random.Pick({Milliseconds(800), Seconds(4), Seconds(4)});
  job.step_timeout = random.Pick({Milliseconds(20), Seconds(1), Seconds(600), Seconds(600)});
  job.timeout = random.Pick({Milliseconds(600), Seconds(3), Seconds(900), Seconds(900)});
  job.longest_pause = random.Pick({Milliseconds(1), Milliseconds(20), Milliseconds(500)});
  job.errands = DrawSubset<Errand>(random);
  return job;
}

Network::Options DrawNetwork(Random& random) {
  return {.longest_latency = random.Pick({absl::Microseconds(100), Milliseconds(2)}),
          .delays_one_in = random.Pick({0, 0, 20, 200}),
          .longest_delay = random.Pick({Milliseconds(20), Seconds(1)}),
          .strays_one_in = random.Pick({0, 0, 12, 60}),
          .repeats_one_in = random.Pick({0, 0, 5, 40}),
          .longest_silence = random.Pick({Milliseconds(50), Seconds(2), Seconds(30)})};
}

}  // namespace

std::string JobPlan::Form() const {
  const std::string keys =
      absl::StrCat(R"("init": "zeros")", spills ? R"(, "cache_bytes": 1)" : "");
  std::string tables = absl::StrFormat(R"("%s": {"dim": %d, %s})", kTable, most_pushes(), keys);
  if (evicts) {
    absl::StrAppendFormat(&tables, R"(, "%s": {"dim": 1, "max_idle_steps": %d, %s})",
                          kEvictingTable, kMaxIdleSteps, keys);
  }
  return absl::StrFormat(
      R"({"optimizer": {"type": "sgd", "lr": 1%s}, "durability": "%s", "checkpoints": {%s},)"
      R"( "mode": {"type": "%s", "accumulate": %d%s},)"
      R"( "groups": [{"name": "%s", "match": "%s"}],)"
      R"( "tables": {%s}})",
      clips ? absl::StrCat(R"(, "global_clipnorm": )", kClipNorm) : "", durability, checkpoint_keys,
      is_sync ? "sync" : "async", accumulate, mode_keys, kAddedTensor, kAddedTensor, tables);
}

Plan Plan::Draw(Random& random) {
  Plan plan;
  plan.nodes = plan.shards = random.Pick({1, 2, 2, 3});
  plan.storage = random.OneIn(3) ? Storage::kSharedDisk : Storage::kOwnDisks;
  if (random.OneIn(16)) plan.storage = Storage::kInMemory;
  for (VirtualExecutor::Pace& pace : plan.paces) {
    pace = {.longest_wait = random.Pick({absl::Microseconds(20), absl::Microseconds(500)}),
            .stalls_one_in = random.Pick({0, 0, 3, 30}),
            .longest_stall = random.Pick({Milliseconds(5), Milliseconds(200)})};
  }
  // A small disk has its logs trimmed often.
  if (random.OneIn(3)) plan.disk.free_bytes = random.Pick({1 << 20, 2 << 20});
  plan.disk.longest_sync = random.Pick({absl::ZeroDuration(), Milliseconds(2), Milliseconds(30)});
  plan.network = DrawNetwork(random);

  const int jobs = random.OneIn(5) ? random.Between(2, 3) : 1;
  for (int job = 0; job < jobs; ++job) {
    const bool is_stored = plan.storage != Storage::kInMemory;
    plan.jobs.push_back(DrawJob(absl::StrCat("job", job), is_stored, random));
  }
  plan.memory_limit_bytes = int64_t{1} << 30;
  if (random.OneIn(40)) {
    plan.jobs.front().is_large = true;
    plan.disk.free_bytes = int64_t{64} << 20;
  } else if (random.OneIn(3)) {
    // Writes then queue for memory, and steps wait for checkpoints.
    plan.memory_limit_bytes = jobs * int64_t{random.Pick({48, 64, 96})} << 10;
    for (JobPlan& job : plan.jobs) job.has_still_tensor = job.evicts = false;
  }

  plan.faults = DrawSubset<Fault>(random);
  // These find the most, since only they meet files that are not synced.
  if (random.OneIn(3)) plan.faults.insert(plan.faults.end(), 2, Fault::kPowerCutAtFile);
  plan.most_faults = random.Pick({2, 4, 8, 12});
  plan.most_events_between_faults = random.Pick({40, 120, 300}) * plan.shards;
  plan.spares_start = !random.OneIn(4);
  plan.longest_outage = random.Pick({Milliseconds(50), Seconds(2), Seconds(20)});
  plan.ends_with_power_cut = plan.storage != Storage::kInMemory && random.OneIn(2);
  return plan;
}

Plan Plan::DrawWithReplicas(Random& random) {
  Plan plan = Draw(random);
  while (plan.storage != Storage::kOwnDisks || plan.memory_limit_bytes < int64_t{1} << 30 ||
         plan.jobs.front().is_large) {
    plan = Draw(random);
  }
  plan.replicas = random.Pick({1, 2, 2, 2, 2, 3, 3});
  plan.spares = random.Pick({0, 1, 1});
  plan.nodes = plan.replicas + (plan.shards > 1 ? random.Pick({0, 1}) : 0) + plan.spares;
  plan.disk.free_bytes *= plan.shards;
  plan.most_events_between_faults = random.Pick({100, 400, 1200}) * plan.nodes;
  plan.heals_between_faults = plan.replicas > 1 && random.OneIn(3);
  if (plan.heals_between_faults) {
    plan.faults = {Fault::kKill,     Fault::kPowerCutAtFile, Fault::kOrderlyStop,
                   Fault::kFreeze,   Fault::kLeaderFreeze,   Fault::kSplit,
                   Fault::kLostDisk, Fault::kResize,         Fault::kDrain};
    plan.network.strays_one_in = plan.network.delays_one_in = 0;
    plan.ends_with_power_cut = false;
  } else {
    for (int fault = static_cast<int>(Fault::kSplit); fault <= static_cast<int>(Fault::kDrain);
         ++fault) {
      if (random.OneIn(static_cast<Fault>(fault) == Fault::kLostDisksOfPartition ? 12 : 2))
        plan.faults.push_back(static_cast<Fault>(fault));
    }
  }
  for (JobPlan& job : plan.jobs) {
    job.may_keep_open_step = true;
    // So that the pushes outlast a few failovers.
    job.longest_pause = random.Pick({Milliseconds(20), Milliseconds(500), Seconds(2), Seconds(4)});
    if (plan.replicas == 1 || !random.OneIn(3)) continue;
    job.durability = "replicated";
    job.has_log = plan.heals_between_faults;
  }
  return plan;
}

std::string Plan::Describe() const {
  constexpr const char* kStorages[] = {"with their own disks", "on one disk", "in memory"};
  std::string text = absl::StrFormat("%d shards %s, each with %d bytes of memory", shards,
                                     kStorages[static_cast<int>(storage)], memory_limit_bytes);
  if (is_mapped()) absl::StrAppendFormat(&text, ", in %d replicas on %d nodes", replicas, nodes);
  for (const JobPlan& job : jobs) {
    absl::StrAppendFormat(&text, "\n  %s has %d workers and is %s", job.name, job.workers,
                          job.Form());
  }
  return text;
}

}  // namespace paramd::server::simulation
