#include "server/serving/served_jobs.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/records/job_identity.h"

namespace paramd::server {
namespace {

// How long a call waits for a job that the trainers may only just have made.
constexpr absl::Duration kNewJobWait = absl::Seconds(2);
constexpr absl::Duration kSlowRead = absl::Seconds(1);

}  // namespace

ServedJobs::LongRead::LongRead(ServedJobs& jobs, std::string job, const ServedStep& step,
                               std::function<void()> cancel)
    : jobs_(jobs),
      job_(std::move(job)),
      next_(step.next),
      began_(jobs.resources_.executor.Now()),
      cancel_(std::move(cancel)) {
  const absl::MutexLock lock(&jobs_.reads_mu_);
  place_ = jobs_.reads_.insert(jobs_.reads_.end(), this);
}

ServedJobs::LongRead::~LongRead() {
  const absl::MutexLock lock(&jobs_.reads_mu_);
  jobs_.reads_.erase(place_);
}

ServedJobs::ServedJobs(Options options, const ShardResources& resources, TaskGroup& tasks)
    : options_(std::move(options)), resources_(resources), tasks_(tasks) {
  last_roll_.set_fault("no answer has come");
  for (size_t i = 0; i < options_.peers.size(); ++i) last_roll_.add_addresses();
}

absl::StatusOr<serving::RollResponse> ServedJobs::Roll(const serving::RollRequest& request) {
  if (request.follows() != options_.follows || request.shard() != resources_.partition ||
      !std::ranges::equal(request.peers(), options_.peers) ||
      request.addresses_size() != request.peers_size()) {
    return Forbidden("all shards need the same --follow and --peers, and each its own --shard");
  }
  // They are freed after the lock.
  std::map<std::string, std::shared_ptr<ServedJob>> before;
  const absl::MutexLock lock(&mu_);
  if (request.fault().empty()) {
    is_listed_ = true;
    lacks_jobs_ = request.lacks_jobs();
    before.swap(jobs_);
    for (const std::string& name : request.jobs()) {
      const auto known = before.find(name);
      jobs_[name] =
          known != before.end() ? known->second : std::make_shared<ServedJob>(resources_, tasks_);
    }
  }
  last_roll_ = request;
  ++rolls_;
  changed_.NotifyAll();
  serving::RollResponse response;
  response.set_address(options_.advertised_address);
  return response;
}

absl::StatusOr<serving::StageResponse> ServedJobs::Stage(const serving::StageRequest& request,
                                                         const Call& call) {
  const std::shared_ptr<ServedJob> job = Find(request.job());
  if (job == nullptr) return absl::UnavailableError("the shard has not heard of the job yet");
  absl::StatusOr<serving::StageResponse> response = job->Stage(request, *options_.source, call);
  if (absl::IsResourceExhausted(response.status())) CancelSlowReads();
  return response;
}

void ServedJobs::Publish(const std::string& name, const std::string& next, absl::Time current_at) {
  if (const std::shared_ptr<ServedJob> job = Find(name)) job->Publish(next, current_at);
  // So that it counts as ready even if nobody asks before the next job comes.
  CheckReady().IgnoreError();
  changed_.NotifyAll();
}

void ServedJobs::CancelSlowReads() {
  const absl::Time slow_since = resources_.executor.Now() - kSlowRead;
  const absl::MutexLock lock(&reads_mu_);
  for (const LongRead* read : reads_) {
    if (read->began_ > slow_since) continue;
    const auto present = StepOf(read->job_, v1::Cursor());
    if (!present.ok() || (*present)->next != read->next_) read->cancel_();
  }
}

absl::Status ServedJobs::Refuse(std::string_view what) const {
  return Forbidden("this server is a read-only follower, and does not %s; use the cluster at %s",
                   std::string(what), options_.follows);
}

absl::Status ServedJobs::CheckListed() const {
  const absl::ReaderMutexLock lock(&mu_);
  if (is_listed_) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("the follower has not learnt the jobs of ",
                                             options_.follows, " yet: ", last_roll_.fault()));
}

// Anyone may ask, so the error names no job and no address.
absl::Status ServedJobs::CheckReady() const {
  if (is_ready_) return absl::OkStatus();
  const absl::ReaderMutexLock lock(&mu_);
  const auto is_loaded = [](const auto& one) { return one.second->step() != nullptr; };
  if (!is_listed_ || lacks_jobs_ || !std::ranges::all_of(jobs_, is_loaded)) {
    return absl::UnavailableError("the follower has not loaded all of its jobs yet");
  }
  is_ready_ = true;
  return absl::OkStatus();
}

bool ServedJobs::IsConnected() const {
  const absl::ReaderMutexLock lock(&mu_);
  return last_roll_.fault().empty() && last_roll_.absent_shards().empty();
}

void ServedJobs::DescribeCluster(v1::GetClusterResponse& response) const {
  response.set_follows(options_.follows);
  const absl::ReaderMutexLock lock(&mu_);
  for (int shard = 0; shard < std::ssize(options_.peers); ++shard) {
    const std::string& told =
        shard == resources_.partition ? options_.advertised_address : last_roll_.addresses(shard);
    response.add_addresses(told.empty() ? options_.peers[shard] : told);
  }
  if (resources_.partition == 0) *response.mutable_absent_shards() = last_roll_.absent_shards();
}

Task<absl::Status> ServedJobs::AwaitFormed(const Call& call) const {
  const auto is_formed = [this] {
    const absl::ReaderMutexLock lock(&mu_);
    const auto& addresses = last_roll_.addresses();
    return resources_.partition != 0 ||
           std::none_of(addresses.begin() + 1, addresses.end(),
                        [](const std::string& address) { return address.empty(); });
  };
  co_return co_await call.Await(changed_, is_formed,
                                [] { return std::string("the follower's other shards"); });
}

std::vector<std::string> ServedJobs::JobNames() const {
  std::vector<std::string> names;
  const absl::ReaderMutexLock lock(&mu_);
  names.reserve(jobs_.size());
  for (const auto& [name, job] : jobs_) names.push_back(name);
  return names;
}

std::shared_ptr<ServedJob> ServedJobs::Find(const std::string& name) const {
  const absl::ReaderMutexLock lock(&mu_);
  const auto found = jobs_.find(name);
  return found != jobs_.end() ? found->second : nullptr;
}

int64_t ServedJobs::rolls() const {
  const absl::ReaderMutexLock lock(&mu_);
  return rolls_;
}

absl::StatusOr<std::shared_ptr<const ServedStep>> ServedJobs::StepOf(
    const std::string& name, const v1::Cursor& cursor) const {
  const std::shared_ptr<ServedJob> job = Find(name);
  if (job == nullptr) {
    PARAMD_RETURN_IF_ERROR(CheckListed());
    return NoSuchJob(name, cursor, JobNames());
  }
  std::shared_ptr<const ServedStep> step = job->step();
  if (step == nullptr) {
    const absl::Status fault = job->fault();
    return absl::UnavailableError(absl::StrCat("the follower has not loaded job ", Quote(name),
                                               " yet", fault.ok() ? "" : ": ", fault.message()));
  }
  if (cursor.job_id() != 0 && cursor.job_id() != step->job_id) return NoSuchJob(name, cursor, {});
  return step;
}

Task<absl::StatusOr<std::shared_ptr<const ServedStep>>> ServedJobs::AwaitStep(
    const std::string& name, const v1::Cursor& cursor, const Call& call) const {
  absl::StatusOr<std::shared_ptr<const ServedStep>> step = StepOf(name, cursor);
  const auto awaited = [&] { return "the follower to catch up with job " + Quote(name); };
  if (!step.ok()) {
    // The roll that is under way may have begun before the job did.
    const int64_t enough_rolls = rolls() + 2;
    const auto is_settled = [&] {
      return StepOf(name, cursor).ok() || (Find(name) == nullptr && rolls() >= enough_rolls);
    };
    const Call briefly = call.Until(call.executor().Now() + kNewJobWait);
    (co_await briefly.Await(changed_, is_settled, awaited)).IgnoreError();
    step = StepOf(name, cursor);
  }
  const auto is_behind = [&](const auto& one) {
    return one.ok() && (*one)->position < cursor.position();
  };
  while (is_behind(step)) {
    // A step that is held keeps later changes out of the tables.
    step->reset();
    const auto has_caught_up = [&] { return !is_behind(StepOf(name, cursor)); };
    PARAMD_CO_RETURN_IF_ERROR(co_await call.Await(changed_, has_caught_up, awaited));
    step = StepOf(name, cursor);
  }
  co_return step;
}

Task<absl::StatusOr<v1::Rates>> ServedJobs::AwaitNewRates(
    const v1::WatchLearningRateRequest& request, const v1::Rates& known, const Call& call) const {
  absl::StatusOr<v1::Rates> rates;
  const auto is_new = [&] {
    const auto step = StepOf(request.job(), request.cursor());
    rates = step.ok() ? absl::StatusOr<v1::Rates>((*step)->rates) : step.status();
    return !rates.ok() || (rates->step() >= request.from_step() &&
                           !google::protobuf::util::MessageDifferencer::Equals(*rates, known));
  };
  const auto awaited = [&] { return "a step of job " + Quote(request.job()); };
  PARAMD_CO_RETURN_IF_ERROR(co_await call.Await(changed_, is_new, awaited));
  co_return rates;
}

Task<absl::Status> ServedJobs::DescribeJob(const v1::DescribeJobRequest& request, const Call& call,
                                           v1::DescribeJobResponse& response) const {
  if (request.state()) co_return Refuse("hold optimizer state");
  PARAMD_CO_ASSIGN_OR_RETURN(const auto step,
                             co_await AwaitStep(request.job(), request.cursor(), call));
  step->Describe(request, response);
  if (const std::shared_ptr<ServedJob> job = Find(request.job())) {
    response.set_lag_seconds(absl::ToDoubleSeconds(job->lag()));
    std::string fault(job->fault().message());
    // A request for changes waits far longer for trainers that are silent than a roll does.
    if (fault.empty()) {
      const absl::ReaderMutexLock lock(&mu_);
      fault = last_roll_.fault();
    }
    if (!fault.empty()) {
      response.add_faults(absl::StrCat("cannot follow ", options_.follows, ": ", fault));
    }
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
