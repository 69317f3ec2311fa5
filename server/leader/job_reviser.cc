#include "server/leader/job_reviser.h"

#include <algorithm>

#include "common/base/text.h"
#include "server/config/buffer_changes.h"
#include "server/config/spec_changes.h"

namespace paramd::server {

Task<absl::Status> JobReviser::Propose(RunningJob& job, const peer::Revision& revision,
                                       const Requester& requester,
                                       absl::FunctionRef<Task<absl::Status>()> adopt) {
  peer::Record record = RecordFor(job.identity().name, job.identity().id);
  *record.mutable_propose()->mutable_revision() = revision;
  co_return co_await polls_.Propose(record, followers_.UnlessAway(requester),
                                    [&](const Polls::Verdicts& /*verdicts*/) { return adopt(); });
}

Task<absl::StatusOr<JobReviser::Revised>> JobReviser::Revise(RunningJob& job, Change change,
                                                             bool awaits_values,
                                                             const Requester& requester) {
  JobSequence& sequence = job.sequence();
  Revised revised{.before = sequence.metadata().revision(), .after = revised.before};
  const v1::JobSpec& present = revised.before->config.canonical;
  AcceptedRevision accepted;
  std::string differences;
  const auto plan = [&] {
    PARAMD_ASSIGN_OR_RETURN(JobConfig config, change(revised.before->config));
    differences = DescribeDifferences(config.canonical, present, "now", "before");
    if (differences.empty()) return absl::OkStatus();
    for (int i = present.tensors_size(); i < config.canonical.tensors_size(); ++i) {
      if (awaits_values) accepted.message.add_awaiting_values(i);
    }
    revised.after = accepted.revision = revised.before->Next(std::move(config));
    *accepted.message.mutable_layout() = accepted.revision->layout.message();
    return absl::OkStatus();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Do<operation::Compute>(plan));
  PARAMD_CO_RETURN_IF_ERROR(sequence.ended());
  revised.step = sequence.step();
  if (differences.empty()) co_return revised;

  PARAMD_CO_RETURN_IF_ERROR(co_await job.durability().AwaitWritable(requester));
  int64_t records = 0;
  const auto adopt = [&]() -> Task<absl::Status> {
    PARAMD_CO_ASSIGN_OR_RETURN(records, job.Adopt(accepted));
    co_return absl::OkStatus();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await Propose(job, accepted.message, requester, adopt));
  revised.step = sequence.step();
  context_.Log(LogLevel::kInfo, "job %s changes at step %d: %s", Quote(sequence.name()),
               revised.step, differences);
  PARAMD_CO_RETURN_IF_ERROR(
      co_await followers_.AwaitReceived(records, /*only_connected=*/false, requester));
  PARAMD_CO_RETURN_IF_ERROR(sequence.ended());
  co_return revised;
}

Task<absl::StatusOr<v1::ExtendJobResponse>> JobReviser::Extend(const v1::ExtendJobRequest& request,
                                                               const Requester& requester) {
  PARAMD_CO_ASSIGN_OR_RETURN(JobDirectory::NameLock lock,
                             co_await jobs_.LockName(request.job(), requester));
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, jobs_.Find(request.job(), request.cursor()));
  PARAMD_CO_RETURN_IF_ERROR(job->CheckMayWrite(request.worker_id()));
  const auto extend = [&](const JobConfig& config) {
    return Extended(config, request, context_.backend());
  };
  PARAMD_CO_RETURN_IF_ERROR(
      (co_await Revise(*job, extend, request.has_initial_values(), requester)).status());
  lock.reset();

  const JobSequence& sequence = job->sequence();
  const JobLayout& layout = sequence.revision().layout;
  v1::ExtendJobResponse response;
  *response.mutable_layout() = layout.message();
  *response.mutable_cursor() = sequence.CursorAt(sequence.position());
  for (const v1::TensorSpec& tensor : request.tensors()) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int index, layout.FindTensor(tensor.name()));
    if (sequence.ledger().awaiting_values().contains(index) ||
        !HaveSameForm(tensor, layout.spec().tensors(index))) {
      response.set_send_initial_values(true);
    }
  }
  PARAMD_CO_RETURN_IF_ERROR(
      co_await job->durability().AwaitDurable(sequence.position(), requester));
  co_return response;
}

Task<absl::StatusOr<v1::ConfigureGroupResponse>> JobReviser::ConfigureGroup(
    const v1::ConfigureGroupRequest& request, const Requester& requester) {
  PARAMD_CO_ASSIGN_OR_RETURN(JobDirectory::NameLock lock,
                             co_await jobs_.LockName(request.job(), requester));
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, jobs_.Find(request.job(), request.cursor()));
  PARAMD_CO_RETURN_IF_ERROR(job->CheckMayWrite(request.worker_id()));
  const auto configure = [&](const JobConfig& config) {
    return Reconfigured(config, request, context_.backend());
  };
  PARAMD_CO_ASSIGN_OR_RETURN(const Revised revised,
                             co_await Revise(*job, configure, /*awaits_values=*/false, requester));
  lock.reset();

  const JobSequence& sequence = job->sequence();
  v1::ConfigureGroupResponse response;
  *response.mutable_cursor() = sequence.CursorAt(sequence.position());
  response.set_step(revised.step);
  const std::vector<std::string> known = revised.before->config.WarningsAt(revised.step);
  for (std::string& warning : revised.after->config.WarningsAt(revised.step)) {
    if (std::ranges::count(known, warning) == 0) response.add_warnings(std::move(warning));
  }
  PARAMD_CO_RETURN_IF_ERROR(
      co_await job->durability().AwaitDurable(sequence.position(), requester));
  co_return response;
}

Task<absl::Status> JobReviser::CommitDeclaring(RunningJob& job, const StagedWrite& write,
                                               const Requester& requester) {
  // Before the lock is taken.
  PARAMD_CO_RETURN_IF_ERROR(co_await job.writes().AwaitTurn(*write.header, requester));
  PARAMD_CO_ASSIGN_OR_RETURN(const JobDirectory::NameLock lock,
                             co_await jobs_.LockName(job.identity().name, requester));
  PARAMD_CO_RETURN_IF_ERROR(job.sequence().ended());

  const v1::AssignOptions& assign = write.header->assign();
  const std::shared_ptr<const JobRevision> present = job.sequence().metadata().revision();
  AcceptedRevision accepted;
  const auto plan = [&] {
    PARAMD_ASSIGN_OR_RETURN(const v1::JobLayout layout,
                            present->layout.Redeclared(assign.buffers()));
    const std::vector<int> changed = RedeclaredIn(layout.spec(), present->layout.spec());
    if (changed.empty()) return absl::OkStatus();
    *accepted.message.mutable_layout() = layout;
    if (assign.initial()) {
      accepted.message.mutable_awaiting_values()->Add(changed.begin(), changed.end());
    }
    PARAMD_ASSIGN_OR_RETURN(JobRevision revision, JobRevision::Read(layout, context_.backend()));
    accepted.revision = std::make_shared<const JobRevision>(std::move(revision));
    return absl::OkStatus();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Do<operation::Compute>(plan));
  if (accepted.revision == nullptr)
    co_return co_await job.writes().Commit(write, nullptr, requester);
  co_return co_await Propose(job, accepted.message, requester,
                             [&] { return job.writes().Commit(write, &accepted, requester); });
}

}  // namespace paramd::server
