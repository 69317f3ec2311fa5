#include "server/leader/job_starter.h"

#include "common/base/text.h"

namespace paramd::server {

Task<absl::StatusOr<JobStarter::Started>> JobStarter::Start(const peer::Record& proposal,
                                                            const Requester& requester,
                                                            Store store) {
  const peer::Start& start = proposal.propose().start();
  const JobIdentity identity{proposal.job(), proposal.job_id(), start.epoch(), start.secret()};
  Started started;
  const auto adopt = [&](const Polls::Verdicts& verdicts) -> Task<absl::Status> {
    const JobDirectory::Adoption adoption = jobs_.BeginAdoption();
    const peer::Verdict& own = verdicts.front();
    const store::JobState& state = own.opening_state();
    std::optional<JobOpening> opening;
    const auto read = [&] {
      PARAMD_ASSIGN_OR_RETURN(JobSequence::Opening sequence,
                              JobSequence::Opening::Read(identity, state, context_.backend()));
      sequence.open_pushes.assign(own.open_pushes().begin(), own.open_pushes().end());
      sequence.seated_ranks = own.seated_ranks();
      opening = JobOpening{std::move(sequence)};
      return absl::OkStatus();
    };
    PARAMD_CO_RETURN_IF_ERROR(co_await context_.Do<operation::Compute>(read));
    PARAMD_CO_RETURN_IF_ERROR(co_await store(*opening));
    started = Adopt(*std::move(opening));
    co_return absl::OkStatus();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await polls_.Propose(proposal, requester, adopt));
  co_return started;
}

JobStarter::Started JobStarter::Adopt(JobOpening opening) {
  const auto job = std::make_shared<RunningJob>(context_, followers_, polls_, std::move(opening));
  const JobIdentity& identity = job->identity();
  if (const std::shared_ptr<RunningJob>& replaced = jobs_.Lookup(identity.name).job) {
    replaced->sequence().End(absl::NotFoundError("job " + Quote(identity.name) + " was replaced"));
  }
  jobs_.Set(identity.name, {identity.id, job});
  context_.Spawn(RunningJob::KeepTime(job));
  if (context_.has_folder()) context_.Spawn(checkpointer_.FollowPolicy(job));

  peer::Record record = RecordFor(identity.name, identity.id);
  record.mutable_adopt();
  return {job, followers_.Publish(std::move(record))};
}

}  // namespace paramd::server
