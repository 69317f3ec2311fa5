#include "server/order/coordinator.h"

#include <algorithm>
#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/config/names.h"
#include "server/config/placement.h"
#include "server/config/spec_changes.h"
#include "server/order/random_id.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(50);

absl::Status CheckOpenRequest(const v1::OpenJobRequest& request) {
  PARAMD_RETURN_IF_ERROR(CheckJobName(request.job()));
  if (!request.run_id().empty()) PARAMD_RETURN_IF_ERROR(CheckLabel("run", request.run_id()));
  if (!v1::IfExists_IsValid(request.if_exists())) {
    return Invalid("unknown if_exists %d", static_cast<int>(request.if_exists()));
  }
  if (request.start_step() < 0 || request.start_step() >= kMaxStep) {
    return Invalid("the start step must be in [0, 2^53), but is %d", request.start_step());
  }
  const bool may_create = request.has_spec() && request.role() != v1::ROLE_OBSERVER;
  if (!may_create && request.if_exists() == v1::IF_EXISTS_REPLACE) {
    return Invalid("only a worker that gives a configuration can replace a job");
  }
  if (!request.has_spec() && request.has_initial_values()) {
    return Invalid("initial values need a spec");
  }
  return WorkerRoster::CheckRequest(request, request.spec().mode().synchronous().workers());
}

}  // namespace

Coordinator::Coordinator(peer::Hello self, Shard& shard)
    : shard_(shard), feed_(std::move(self)), ticker_([this] {
        while (!stopping_.WaitForNotificationWithTimeout(kTickInterval)) {
          for (const auto& sequencer : AllJobs()) sequencer->Tick();
        }
      }) {}

Coordinator::~Coordinator() {
  stopping_.Notify();
  ticker_.join();
}

absl::StatusOr<Coordinator::NameLock> Coordinator::LockName(const std::string& name,
                                                            const Call& call) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return !locked_names_.contains(name); },
      [&] { return "another change to job " + Quote(name); }));
  return NameLock(&*locked_names_.insert(name).first, [this](const std::string* locked) {
    const absl::MutexLock unlocking(&mu_);
    locked_names_.erase(locked_names_.find(*locked));
  });
}

absl::Status Coordinator::OpenJob(const v1::OpenJobRequest& request, const Call& call,
                                  v1::OpenJobResponse& response) {
  PARAMD_RETURN_IF_ERROR(CheckOpenRequest(request));
  std::optional<JobConfig> config;
  if (request.has_spec()) {
    PARAMD_ASSIGN_OR_RETURN(config, JobConfig::Read(request.spec(), shard_.resources().backend));
  }
  PARAMD_ASSIGN_OR_RETURN(NameLock name_lock, LockName(request.job(), call));
  const absl::StatusOr<std::shared_ptr<Sequencer>> found = Find(request.job(), v1::Cursor());
  if (!found.ok() && (!config || request.role() == v1::ROLE_OBSERVER)) return found.status();

  if (found.ok()) {
    Sequencer& existing = **found;
    const bool is_own =
        existing.HasAdmitted(request) || (!request.run_id().empty() && existing.health().ok() &&
                                          request.run_id() == existing.run_id());
    if (!is_own && request.if_exists() == v1::IF_EXISTS_ERROR) {
      return absl::AlreadyExistsError(absl::StrCat("job ", Quote(request.job()), " exists"));
    }
    if (is_own || request.if_exists() != v1::IF_EXISTS_REPLACE) {
      PARAMD_RETURN_IF_ERROR(CheckJoin(request, config, existing));
      name_lock.reset();
      return existing.Join(request, /*created=*/false, call, response);
    }
  }
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<Sequencer> made, Create(request, *config, call));
  // Still under the name's lock, so that the creator is the one to send the initial values.
  return made->Join(request, /*created=*/true, call, response);
}

absl::Status Coordinator::CheckJoin(const v1::OpenJobRequest& request,
                                    const std::optional<JobConfig>& config,
                                    const Sequencer& existing) const {
  PARAMD_RETURN_IF_ERROR(existing.health());
  if (!config) return absl::OkStatus();
  const std::string differences = DescribeDifferences(existing.first_spec(), config->canonical);
  if (differences.empty()) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, existing.job().model());
  if (DescribeDifferences(model->config.canonical, config->canonical).empty()) {
    return absl::OkStatus();
  }
  return Forbidden(
      "job %s was created with another configuration: %s. Give the same one or just the name to "
      "join it, or if_exists='replace' to start again",
      Quote(request.job()), differences);
}

absl::StatusOr<std::shared_ptr<Sequencer>> Coordinator::Create(const v1::OpenJobRequest& request,
                                                               const JobConfig& config,
                                                               const Call& call) {
  const std::string& name = request.job();
  const std::shared_ptr<Sequencer> replaced = Find(name, v1::Cursor()).value_or(nullptr);
  if (replaced == nullptr && ListJobs().size() >= kMaxJobs) {
    return Exhausted("the cluster holds %d jobs, which is the limit; delete some", kMaxJobs);
  }
  PARAMD_RETURN_IF_ERROR(feed_.AwaitWhole(call));
  peer::Record record;
  record.set_job(name);
  record.set_job_id(RandomId());
  peer::Record adopt = record;
  adopt.mutable_adopt();
  peer::Propose& propose = *record.mutable_propose();
  *propose.mutable_layout() =
      PlaceTensors(config.canonical, v1::JobLayout(), shard_.resources().shard_count);
  propose.set_start_step(request.start_step());
  propose.set_awaits_values(request.has_initial_values());
  propose.set_secret(RandomId());

  std::shared_ptr<Sequencer> made;
  int64_t records = 0;
  PARAMD_RETURN_IF_ERROR(Propose(std::move(record), call, [&]() -> absl::Status {
    if (replaced != nullptr) {
      replaced->Retire(absl::NotFoundError(absl::StrCat("job ", Quote(name), " was replaced")));
    }
    records = feed_.Append(adopt);
    shard_.Receive(adopt);
    PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<ShardJob> job, shard_.Find(name, v1::Cursor()));
    PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job->model());
    made = std::make_shared<Sequencer>(std::move(job), *model, request.run_id(), feed_, shard_);
    const absl::MutexLock lock(&mu_);
    jobs_[name] = made;
    return absl::OkStatus();
  }));
  PARAMD_RETURN_IF_ERROR(feed_.AwaitReceived(records, /*only_connected=*/false, call));
  return made;
}

absl::StatusOr<int64_t> Coordinator::Revise(Sequencer& sequencer, const Model& present,
                                            const JobConfig& config, bool awaits_values,
                                            const Call& call) {
  if (DescribeDifferences(present.config.canonical, config.canonical).empty()) {
    PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, sequencer.job().Rates({}));
    return rates.step();
  }
  const JobIdentity& job = sequencer.job().identity();
  peer::Record record;
  record.set_job(job.name);
  record.set_job_id(job.id);
  *record.mutable_propose()->mutable_layout() =
      PlaceTensors(config.canonical, present.layout.message(), shard_.resources().shard_count);
  record.mutable_propose()->set_awaits_values(awaits_values);

  Sequencer::Adoption adoption;
  PARAMD_RETURN_IF_ERROR(Propose(std::move(record), call, [&]() -> absl::Status {
    PARAMD_ASSIGN_OR_RETURN(adoption, sequencer.Adopt(awaits_values));
    return absl::OkStatus();
  }));
  spdlog::info("job {} changes at step {}: {}", Quote(job.name), adoption.step,
               DescribeDifferences(config.canonical, present.config.canonical, "now", "before"));
  PARAMD_RETURN_IF_ERROR(feed_.AwaitReceived(adoption.records, /*only_connected=*/false, call));
  return adoption.step;
}

absl::Status Coordinator::Propose(peer::Record record, const Call& call,
                                  const std::function<absl::Status()>& adopt) {
  int64_t restarts_before = 0;
  int64_t number = 0;
  {
    const absl::MutexLock membership(&membership_mu_);
    const absl::MutexLock lock(&mu_);
    restarts_before = restarts_;
    number = ++last_proposal_;
    verdicts_[number];
  }
  record.mutable_propose()->set_number(number);
  feed_.Append(record);
  Receive(0, *shard_.Receive(record));

  absl::Status status = AwaitVerdicts(number, call);
  if (status.ok()) {
    const absl::MutexLock membership(&membership_mu_);
    status = restarts_ == restarts_before ? adopt() : absl::AbortedError("a shard has restarted");
  }
  if (!status.ok()) {
    record.mutable_withdraw();
    feed_.Append(record);
    shard_.Receive(record);
  }
  return status;
}

absl::Status Coordinator::AwaitVerdicts(int64_t proposal, const Call& call) {
  const absl::MutexLock lock(&mu_);
  const std::map<int, absl::Status>& verdicts = verdicts_[proposal];
  absl::Status status = call.Await(
      mu_, [&] { return std::ssize(verdicts) == shard_.resources().shard_count; },
      [&] {
        int silent = 0;
        while (verdicts.contains(silent)) ++silent;
        return feed_.Describe(silent) + " to accept the job";
      });
  for (const auto& [shard, verdict] : verdicts) {
    status.Update(shard == 0 ? verdict : Within(feed_.Describe(shard), verdict));
  }
  verdicts_.erase(proposal);
  return status;
}

absl::Status Coordinator::CloseWorker(const v1::CloseWorkerRequest& request, const Call& call) {
  const auto sequencer = Find(request.job(), request.cursor());
  if (!sequencer.ok()) return absl::OkStatus();
  (*sequencer)->Leave(request.worker_id());
  if (!(*sequencer)->IsStillborn()) return absl::OkStatus();
  // So that an open whose initial values were refused leaves nothing behind.
  PARAMD_ASSIGN_OR_RETURN(const NameLock name_lock, LockName(request.job(), call));
  if ((*sequencer)->IsStillborn()) Remove(**sequencer);
  return absl::OkStatus();
}

absl::Status Coordinator::ExtendJob(const v1::ExtendJobRequest& request, const Call& call,
                                    v1::ExtendJobResponse& response) {
  PARAMD_ASSIGN_OR_RETURN(const NameLock name_lock, LockName(request.job(), call));
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer, Find(request.job(), request.cursor()));
  PARAMD_RETURN_IF_ERROR(sequencer->CheckMayWrite(request.worker_id()));
  PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<const Model> model, sequencer->job().model());
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config,
                          Extended(model->config, request, shard_.resources().backend));
  PARAMD_RETURN_IF_ERROR(
      Revise(*sequencer, *model, config, request.has_initial_values(), call).status());

  PARAMD_ASSIGN_OR_RETURN(model, sequencer->job().model());
  *response.mutable_layout() = model->layout.message();
  for (const v1::TensorSpec& tensor : request.tensors()) {
    PARAMD_ASSIGN_OR_RETURN(const int index, model->layout.FindTensor(tensor.name()));
    if (sequencer->AwaitsValues(index)) response.set_send_initial_values(true);
  }
  // Last, so that it covers initial values that another worker has committed meanwhile.
  PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, sequencer->job().Rates({}));
  *response.mutable_cursor() = rates.cursor();
  return absl::OkStatus();
}

absl::Status Coordinator::ConfigureGroup(const v1::ConfigureGroupRequest& request, const Call& call,
                                         v1::ConfigureGroupResponse& response) {
  PARAMD_ASSIGN_OR_RETURN(const NameLock name_lock, LockName(request.job(), call));
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer, Find(request.job(), request.cursor()));
  PARAMD_RETURN_IF_ERROR(sequencer->CheckMayWrite(request.worker_id()));
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, sequencer->job().model());
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config,
                          Reconfigured(model->config, request, shard_.resources().backend));
  PARAMD_ASSIGN_OR_RETURN(const int64_t step,
                          Revise(*sequencer, *model, config, /*awaits_values=*/false, call));

  PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, sequencer->job().Rates({}));
  *response.mutable_cursor() = rates.cursor();
  response.set_step(step);
  const std::vector<std::string> known = model->config.WarningsAt(step);
  for (std::string& warning : config.WarningsAt(step)) {
    if (std::find(known.begin(), known.end(), warning) == known.end()) {
      response.add_warnings(std::move(warning));
    }
  }
  return absl::OkStatus();
}

absl::Status Coordinator::DeleteJob(const v1::DeleteJobRequest& request, const Call& call) {
  PARAMD_ASSIGN_OR_RETURN(const NameLock name_lock, LockName(request.job(), call));
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer, Find(request.job(), request.cursor()));
  return feed_.AwaitReceived(Remove(*sequencer), /*only_connected=*/true, call);
}

int64_t Coordinator::Remove(Sequencer& sequencer) {
  const std::string& name = sequencer.job().identity().name;
  const absl::MutexLock membership(&membership_mu_);
  const int64_t records =
      sequencer.Delete(absl::NotFoundError(absl::StrCat("job ", Quote(name), " was deleted")));
  const absl::MutexLock lock(&mu_);
  jobs_.erase(name);
  return records;
}

std::vector<std::string> Coordinator::ListJobs() const {
  std::vector<std::string> names;
  for (const auto& sequencer : AllJobs()) names.push_back(sequencer->job().identity().name);
  return names;
}

std::vector<std::shared_ptr<Sequencer>> Coordinator::AllJobs() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<Sequencer>> all;
  all.reserve(jobs_.size());
  for (const auto& [name, sequencer] : jobs_) all.push_back(sequencer);
  return all;
}

absl::StatusOr<std::shared_ptr<Sequencer>> Coordinator::Find(const std::string& name,
                                                             const v1::Cursor& cursor) const {
  {
    const absl::MutexLock lock(&mu_);
    const auto found = jobs_.find(name);
    if (found != jobs_.end() &&
        (cursor.job_id() == 0 || cursor.job_id() == found->second->job().identity().id)) {
      return found->second;
    }
  }
  return NoSuchJob(name, cursor, ListJobs());
}

absl::StatusOr<RecordFeed::Admission> Coordinator::Connect(const peer::Hello& hello) {
  const absl::MutexLock membership(&membership_mu_);
  PARAMD_ASSIGN_OR_RETURN(RecordFeed::Admission admission, feed_.Connect(hello));
  if (!admission.restarted) return admission;
  ++restarts_;
  for (const auto& sequencer : AllJobs()) {
    sequencer->Delete(absl::DataLossError(absl::StrFormat(
        "job %s is lost, because %s restarted without its part; delete or replace the job",
        Quote(sequencer->job().identity().name), feed_.Describe(hello.shard()))));
  }
  return admission;
}

void Coordinator::Receive(int shard, const peer::Notice& notice) {
  if (notice.has_verdict()) {
    const absl::MutexLock lock(&mu_);
    const auto open = verdicts_.find(notice.verdict().proposal());
    if (open != verdicts_.end()) open->second[shard] = FromFailure(notice.verdict().refusal());
    return;
  }
  v1::Cursor cursor;
  cursor.set_job_id(notice.job_id());
  if (const auto sequencer = Find(notice.job(), cursor); sequencer.ok()) {
    (*sequencer)->Receive(shard, notice);
  }
}

}  // namespace paramd::server
