#include "tests/simulation/workers.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace paramd::server::simulation {
namespace {

// The real client's.
constexpr absl::Duration kDefaultTimeout = absl::Minutes(15);

bool TakesPushNumber(Errand errand) {
  return errand == Errand::kAbandonPush || errand == Errand::kPushNotANumber;
}

// For a job that is lost, and for the checkpoints of one whose deletion was cut short.
bool AdvisesReplacing(const absl::Status& status) {
  return absl::StrContains(status.message(), "delete or replace it") ||
         absl::StrContains(status.message(), "to start afresh");
}

}  // namespace

Workers::Workers(World& world, const Plan& plan, Network& network, std::deque<JobChecker>& checkers)
    : world_(world), network_(network) {
  for (size_t job = 0; job < plan.jobs.size(); ++job) {
    JobScene& scene = scenes_.emplace_back(JobScene{world, plan, plan.jobs[job], checkers[job]});
    for (int rank = 0; rank < scene.job.workers; ++rank) {
      Detach(Work(workers_.emplace_back(Worker{scene, rank})));
    }
    if (scene.job.removal != JobPlan::Removal::kNone) Detach(Remove(scene));
  }
}

Workers::Process& Workers::StartProcess(const std::string& name) {
  const std::string numbered = absl::StrCat(name, "/", processes_.size());
  return processes_.emplace_back(world_, numbered, network_.AddPort(numbered));
}

void Workers::KillOne() {
  Process& process = *workers_[world_.random().Below(std::ssize(workers_))].process;
  world_.Trace("%s dies", process.executor.name());
  process.port.CutOff();
  process.killed.Cancel(absl::CancelledError("killed"));
}

void Workers::FreezeOne(absl::Duration duration) {
  workers_[world_.random().Below(std::ssize(workers_))].process->executor.FreezeFor(duration);
}

template <class Response, class Request>
Task<> Workers::Operate(const char* method, Request request, const char* counted) {
  ++removing_;
  Process& process = StartProcess("operator");
  const ModelClient client(process.port, process.call, absl::Seconds(2));
  Response response;
  const absl::Status status = co_await client.Ask(method, request, response);
  if (status.ok()) world_.Count(counted);
  --removing_;
}

void Workers::Resize(int nodes) {
  v1::ResizeRequest request;
  request.set_nodes(nodes);
  Detach(Operate<v1::ResizeResponse>("Resize", request, "resizes"));
}

void Workers::Drain(int node) {
  v1::DrainRequest request;
  request.set_address(AddressOfNode(node));
  Detach(Operate<v1::DrainResponse>("Drain", request, "drains"));
}

void Workers::GiveUp() {
  has_given_up_ = true;
  for (size_t i = 0; i < processes_.size(); ++i)
    processes_[i].killed.Cancel(absl::CancelledError("killed"));
}

void Workers::AskToFinish() {
  must_finish_ = true;
  for (JobScene& scene : scenes_) scene.may_be_removed = false;
  asked_to_finish_.NotifyAll();
}

Task<> Workers::AwaitRequestToFinish(const Call& call) {
  const auto is_asked = [this] { return must_finish_; };
  (co_await call.Await(asked_to_finish_, is_asked, [] { return ""; })).IgnoreError();
}

v1::OpenJobRequest Workers::OpeningOf(const JobScene& scene) {
  v1::OpenJobRequest request;
  request.set_job(scene.job.name);
  *request.mutable_spec() = scene.spec;
  request.set_has_initial_values(true);
  request.set_request_id(world_.random().Next());
  request.set_lease_seconds(absl::ToDoubleSeconds(scene.job.lease));
  if (world_.has_faults()) {
    request.set_step_timeout_seconds(absl::ToDoubleSeconds(scene.job.step_timeout));
  }
  return request;
}

Task<> Workers::Work(Worker& worker) {
  ++sending_;
  ++working_;
  absl::Duration pause = absl::Milliseconds(30);
  while (true) {
    worker.process = &StartProcess(absl::StrCat(worker.scene.job.name, ".", worker.rank));
    const Call& call = worker.process->call;
    (co_await call.Sleep(pause / 8 + world_.random().UpTo(pause))).IgnoreError();
    if (worker.has_sent_all) co_await AwaitRequestToFinish(call);
    const bool has_finished = co_await RunOnce(worker);
    if (has_finished || has_given_up_) break;
    pause = std::min(2 * pause, absl::Seconds(8));
  }
  --working_;
}

Task<bool> Workers::RunOnce(Worker& worker) {
  Process& process = *worker.process;
  JobScene& scene = worker.scene;
  v1::OpenJobRequest request = OpeningOf(scene);
  if (scene.job.gives_ranks) request.set_rank(worker.rank);
  const absl::Duration timeout = world_.has_faults() ? scene.job.timeout : kDefaultTimeout;
  Session session(scene, process.port, process.call, timeout);
  absl::Status opened = co_await session.Open(request);
  if (AdvisesReplacing(opened)) {
    // The checker objects if the job should still be there.
    world_.Count("jobs started afresh");
    request.set_if_exists(v1::IF_EXISTS_REPLACE);
    request.set_run_id("afresh");
    opened = co_await session.Open(request);
  }
  if (!opened.ok()) co_return false;

  TaskGroup lease(process.executor);
  lease.Spawn(Lane::kCalls, [&](const Call& open) -> Task<> {
    const Call alive = open.Unless(process.killed);
    co_await session.client().KeepRenewing(alive);
  });
  const absl::StatusOr<bool> has_finished = co_await Train(worker, session);
  co_await lease.Stop(absl::CancelledError());
  co_await session.client().Close();
  co_return has_finished.value_or(false);
}

Task<absl::StatusOr<bool>> Workers::Train(Worker& worker, Session& session) {
  const JobPlan& job = worker.scene.job;
  PARAMD_CO_RETURN_IF_ERROR(co_await session.FinishOpening());
  PARAMD_CO_RETURN_IF_ERROR(co_await SendPlannedPushes(worker, session));
  if (!std::exchange(worker.has_sent_all, true)) --sending_;
  // A sync step would wait for it.
  if (job.is_sync && !must_finish_) co_return false;
  co_await AwaitRequestToFinish(worker.process->call);
  PARAMD_CO_RETURN_IF_ERROR(worker.process->call.interruption());

  for (int joined = 0; joined < job.accumulate;) {
    if (worker.spare_pushes-- == 0) {
      world_.Require(Broken(kNothingHangs, "the pushes of %s fail without a fault", job.name));
      co_return true;
    }
    PARAMD_CO_ASSIGN_OR_RETURN(const bool has_joined, co_await session.Push());
    joined += has_joined ? 1 : 0;
  }
  co_return true;
}

Task<absl::Status> Workers::SendPlannedPushes(Worker& worker, Session& session) {
  const JobPlan& job = worker.scene.job;
  const Call& call = worker.process->call;
  Random& random = world_.random();
  while (worker.pushes_left > 0) {
    PARAMD_CO_RETURN_IF_ERROR(co_await call.Sleep(random.UpTo(job.longest_pause)));
    absl::Status status;
    if (!job.errands.empty() && random.OneIn(4)) {
      const Errand errand = job.errands[random.Below(std::ssize(job.errands))];
      if (TakesPushNumber(errand)) --worker.pushes_left;
      status = co_await session.Run(errand);
      // The write may be in doubt.
      if (TakesPushNumber(errand) || errand == Errand::kExtend) PARAMD_CO_RETURN_IF_ERROR(status);
    } else {
      --worker.pushes_left;
      status = (co_await session.Push()).status();
      if (!status.ok() && (session.client().is_in_doubt() || random.OneIn(2))) co_return status;
    }
    if (absl::IsNotFound(status)) co_return status;
  }
  co_return absl::OkStatus();
}

Task<> Workers::Remove(JobScene& scene) {
  ++removing_;
  Process& process = StartProcess(scene.job.name + ".admin");
  const int after_pushes = world_.random().Between(0, scene.job.pushes_per_worker);
  while (scene.checker.pushes_begun() < after_pushes && world_.has_faults()) {
    (co_await process.call.Sleep(world_.random().UpTo(absl::Milliseconds(500)))).IgnoreError();
  }
  scene.may_be_removed = true;
  scene.checker.ReleaseAll();

  const bool replaces = scene.job.removal == JobPlan::Removal::kReplacement;
  v1::OpenJobRequest request = OpeningOf(scene);
  if (replaces) {
    request.set_if_exists(v1::IF_EXISTS_REPLACE);
    request.set_run_id("replacement");
  } else {
    request.set_role(v1::ROLE_OBSERVER);
  }
  Session session(scene, process.port, process.call, absl::Seconds(30));
  absl::Status status = co_await session.Open(request);
  if (status.ok() && replaces) {
    status = co_await session.FinishOpening();
    co_await session.client().Close();
  } else if (status.ok()) {
    status = co_await session.DeleteJob();
  }
  if (status.ok()) world_.Count(replaces ? "replacements" : "deletions");
  --removing_;
}

Task<> Workers::AuditAndDelete() {
  for (JobScene& scene : scenes_) {
    Process& process = StartProcess(scene.job.name + ".audit");
    v1::OpenJobRequest request;
    request.set_job(scene.job.name);
    request.set_role(v1::ROLE_OBSERVER);
    Session session(scene, process.port, process.call, absl::Seconds(60));
    absl::Status status = co_await session.Open(request);
    if (status.ok()) status = co_await session.Audit();
    if (status.ok()) status = co_await session.DeleteJob();
    if (!status.ok()) {
      world_.Require(Broken(kAcknowledgedStays, "in the end %s answers %s", scene.job.name,
                            status.ToString()));
    }
    world_.Require(scene.checker.CheckSteps());
  }
}

}  // namespace paramd::server::simulation
