#include "server/shard/job_start.h"

#include <utility>

#include "common/base/status.h"
#include "server/checkpoint/data_folder.h"
#include "server/shard/job_replay.h"

namespace paramd::server {

Task<absl::StatusOr<StartedJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                          const ShardRole& role, const ShardResources& resources,
                                          const Applier::Hooks& hooks, BulkWork& work) {
  PARAMD_CO_ASSIGN_OR_RETURN(JobReplay replay, co_await JobReplay::Load(record, credit_bytes, role,
                                                                        resources, hooks, work));
  const absl::Time began = resources.executor.Now();
  for (const peer::LogRange& range : record.propose().start().replay()) {
    const LogPlace place =
        resources.folder->LogOf(record.job(), record.job_id(), resources.partition_count);
    const VisitRecord take = [&](const LoggedRecord& logged) {
      return replay.Take(logged, range.format(), work);
    };
    absl::Status status = co_await ReadLog(place, range, take, work);
    if (status.ok()) status = co_await replay.Reach(range.through(), range.keeps_open_step());
    PARAMD_CO_RETURN_IF_ERROR(Within("replaying the log", status));
  }
  StartedJob started{replay.job()};
  PARAMD_CO_ASSIGN_OR_RETURN(started.opening,
                             started.job->FinishStart(resources.executor.Now() - began));
  co_return started;
}

absl::StatusOr<StartedJob> ResumeJob(const peer::Record& record, ParkedJob parked,
                                     const ShardRole& role, const ShardResources& resources,
                                     const Applier::Hooks& hooks) {
  const peer::Start& start = record.propose().start();
  if (parked.id != record.job_id() || parked.state.position() != start.state().position()) {
    return absl::UnavailableError("it holds another state of the job");
  }
  if (!start.keeps_open_step()) {
    parked.ledger.ForgetOpenStep();
    parked.open_step = nullptr;
  }
  const absl::Duration replay_time = parked.replay_time;
  StartedJob started;
  PARAMD_ASSIGN_OR_RETURN(
      started.job, ShardJob::Create({record.job(), record.job_id(), start.epoch(), start.secret()},
                                    role, std::move(parked), resources, hooks));
  PARAMD_ASSIGN_OR_RETURN(started.opening, started.job->FinishStart(replay_time));
  return started;
}

}  // namespace paramd::server
