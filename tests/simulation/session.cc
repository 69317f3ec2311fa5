#include "tests/simulation/session.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/records/records.h"

namespace paramd::server::simulation {
namespace {

constexpr double kNewRate = 2;

}  // namespace

absl::Status Session::Expected(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return status;
    case absl::StatusCode::kDeadlineExceeded:
      if (absl::StrContains(status.message(), "called off")) world_.Count("steps called off");
      break;
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kCancelled:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kDataLoss:
      break;
    default:
      world_.Require(Broken(kNoInternalError, "a good request gets %s", status.ToString()));
  }
  world_.Trace("fails: %s", status.ToString());
  return status;
}

Task<absl::Status> Session::Open(const v1::OpenJobRequest& request) {
  PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Open(request)));
  world_.Require(scene_.checker.SeeOpening(client_.opened()));
  base_step_ = client_.opened().step();
  co_return absl::OkStatus();
}

Task<absl::Status> Session::FinishOpening() {
  if (client_.opened().send_initial_values()) {
    const Values values = InitialValuesOf(scene_.job);
    PARAMD_CO_RETURN_IF_ERROR(co_await AssignInitial(values));
  }
  owed().must_exist |= began_safe_ && !scene_.may_be_removed;
  co_return absl::OkStatus();
}

Task<absl::Status> Session::AssignInitial(const Values& values) {
  v1::WriteHeader header;
  header.mutable_assign()->set_initial(true);
  co_return Expected((co_await client_.Write(values, header)).status());
}

int Session::BeginPush(Places places) {
  const v1::OpenJobResponse& opened = client_.opened();
  const std::optional<int> rank = opened.has_rank() ? std::optional(opened.rank()) : std::nullopt;
  const int push = scene_.checker.BeginPush({opened.cursor().job_id(), rank, places});
  world_.Trace("begins push %d of %s, to the places %s", push, scene_.job.name, places.to_string());
  return push;
}

void Session::SeeResult(int push, const v1::Progress& seen, const v1::WriteResult& result) {
  world_.Count(result.late() ? "late pushes" : "acknowledged pushes");
  if (result.repeated()) world_.Count("retries that were recognised");
  if (result.steps_lost() > 0) world_.Count("results with lost steps");
  if (result.pushes_lost() > 0) world_.Count("results with lost pushes");
  if (scene_.job.is_sync && result.applied() && result.workers() < scene_.job.workers) {
    world_.Count("results of steps without some rank");
  }
  world_.Require(scene_.checker.SeeResult(push, seen, result));
  base_step_ = result.step();

  const int64_t position = result.cursor().position();
  if (result.steps_lost() + result.pushes_lost() == 0 &&
      EpochOf(position) > EpochOf(seen.position())) {
    for (const int open : open_pushes_) {
      world_.Count("open steps that outlived their epoch");
      world_.Require(scene_.checker.SeeKept(open, seen.step(), position));
    }
  }
  if (!result.applied() && !result.late()) open_pushes_.push_back(push);
  open_pushes_.erase(open_pushes_.begin(), open_pushes_.end() - client_.seen().accumulated());
}

Task<absl::StatusOr<bool>> Session::Push() {
  const Places places = DrawPlaces(scene_.job, world_.random());
  const int push = BeginPush(places);
  const Values gradient = GradientOf(scene_.job, push, places);
  v1::WriteHeader header;
  header.mutable_push()->set_base_step(base_step_);
  if (client_.opened().has_rank()) header.mutable_push()->set_bookmark(BookmarkOf(push));
  if (world_.random().OneIn(3)) header.mutable_pull();
  header.set_result_may_come_last(world_.random().OneIn(2));
  if (world_.random().OneIn(2)) header.set_attempt(world_.random().Next());
  ModelClient::RowsOn lookup;
  if (world_.random().OneIn(3)) {
    lookup = [shards = scene_.plan.shards](int shard) { return RowsOn(shard, shards); };
  }

  const v1::Progress seen = client_.seen();
  const absl::StatusOr<ModelClient::Written> written =
      co_await client_.WriteAndLookUp(gradient, header, lookup);
  if (Expected(written.status()).ok()) {
    const v1::WriteResult& result = written->result;
    SeeResult(push, seen, result);
    if (lookup) world_.Count("lookups on pushes");
    if (header.attempt() != 0 && scene_.plan.shards > 1) world_.Count("receipts sent by shards");
    world_.Require(scene_.checker.SeeRead(result.cursor(), result.cursor().position(),
                                          result.step(), written->weights));
    co_return !result.late();
  }

  const auto resolved = co_await client_.Resolve();
  PARAMD_CO_RETURN_IF_ERROR(Expected(resolved.status()));
  if (resolved->has_value()) {
    world_.Count("failed pushes that had committed");
    SeeResult(push, seen, **resolved);
    co_return !(*resolved)->late();
  }
  world_.Count("failed pushes that had not committed");
  world_.Require(scene_.checker.SeeRefusal(push));
  co_return written.status();
}

Task<absl::Status> Session::Run(Errand errand) {
  switch (errand) {
    case Errand::kPull:
      return Pull();
    case Errand::kLookup:
      return Lookup();
    case Errand::kReportMetric:
      return ReportMetric();
    case Errand::kCheckpoint:
      return Checkpoint();
    case Errand::kSnapshot:
      return Snapshot();
    case Errand::kChanges:
      return ReadChanges();
    case Errand::kExtend:
      return Extend();
    case Errand::kConfigure:
      return Configure();
    case Errand::kAbandonPush:
      return AbandonPush();
    case Errand::kPushNotANumber:
      break;
  }
  return PushNotANumber();
}

Task<absl::Status> Session::AbandonPush() {
  const Places places = DrawPlaces(scene_.job, world_.random());
  const int push = BeginPush(places);
  world_.Require(scene_.checker.SeeRefusal(push));
  const Values gradient = GradientOf(scene_.job, push, places);
  PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Abandon(gradient)));
  world_.Count("abandoned pushes");
  co_return absl::OkStatus();
}

// Only one shard's part is bad, and the others must not apply theirs.
Task<absl::Status> Session::PushNotANumber() {
  const Places places = DrawPlaces(scene_.job, world_.random());
  const int push = BeginPush(places);
  world_.Require(scene_.checker.SeeRefusal(push));
  Values gradient = GradientOf(scene_.job, push, places);
  (gradient.dense.empty() ? gradient.tables[kTable].begin()->second
                          : gradient.dense.rbegin()->second)[push] = NAN;
  const v1::WriteHeader header;
  const absl::Status status = (co_await client_.Write(gradient, header)).status();
  if (status.ok()) world_.Require(Broken(kAllOrNothingOnce, "push %d has NaN, and is taken", push));
  if (!absl::IsInvalidArgument(status)) co_return Expected(status);
  world_.Count("refused pushes");
  co_return Expected((co_await client_.Resolve()).status());
}

Task<absl::Status> Session::Pull() {
  const auto request = client_.NewRequest<v1::PullStreamRequest>();
  int64_t oldest_step = PushTimeline::kNever;
  for (int shard = 0; shard < scene_.plan.shards; ++shard) {
    v1::PullStreamResponse response;
    PARAMD_CO_RETURN_IF_ERROR(
        Expected(co_await client_.Read(shard, "PullStream", request, response)));
    world_.Count("reads");
    world_.Require(scene_.checker.SeeRead(request.cursor(), response.position(), response.step(),
                                          response.weights()));
    oldest_step = std::min(oldest_step, response.step());
  }
  base_step_ = oldest_step;
  co_return absl::OkStatus();
}

Task<absl::Status> Session::Lookup() {
  for (int shard = 0; shard < scene_.plan.shards; ++shard) {
    auto request = client_.NewRequest<v1::LookupRequest>();
    *request.add_tables() = RowsOn(shard, scene_.plan.shards);
    v1::LookupResponse response;
    PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Read(shard, "Lookup", request, response)));
    v1::Chunk weights;
    *weights.add_sparse() = request.tables(0);
    for (const v1::Rows& rows : response.tables()) weights.mutable_sparse(0)->set_data(rows.data());
    world_.Count("reads");
    world_.Require(
        scene_.checker.SeeRead(request.cursor(), response.position(), response.step(), weights));
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Session::ReportMetric() {
  auto request = client_.NewRequest<v1::ReportMetricRequest>();
  request.mutable_id()->set_worker_id(client_.opened().worker_id());
  request.mutable_id()->set_sequence(++metrics_reported_);
  request.set_name(absl::StrFormat("of-%016x", client_.opened().worker_id()));
  request.set_value(static_cast<double>(metrics_reported_));
  v1::ReportMetricResponse response;
  PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Ask("ReportMetric", request, response)));
  client_.Reach(response.rates().cursor());
  world_.Count("metrics");
  if (scene_.job.has_log) owed().metrics[request.name()] = request.value();
  co_return absl::OkStatus();
}

Task<absl::Status> Session::Checkpoint() {
  auto request = client_.NewRequest<v1::CreateCheckpointRequest>();
  if (world_.random().OneIn(3)) request.set_tag(absl::StrFormat("t%016x", world_.random().Next()));
  v1::CreateCheckpointResponse response;
  PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Ask("CreateCheckpoint", request, response)));
  owed().step = std::max(owed().step, response.checkpoint().step());
  if (!request.tag().empty()) scene_.tagged.push_back(response.checkpoint());
  co_return co_await ReadCheckpoint(response.checkpoint());
}

Task<absl::Status> Session::Snapshot() {
  const Call limited = call_.Until(world_.now() + scene_.job.timeout);
  CallerStream stream(dialer_, /*shard=*/0, "OpenSnapshot", limited);
  stream.Post(client_.NewRequest<v1::OpenSnapshotRequest>(), /*is_last=*/true);
  v1::OpenSnapshotResponse response;
  PARAMD_CO_ASSIGN_OR_RETURN(const bool is_open, co_await stream.Receive(response));
  if (!is_open) co_return Expected(stream.status());
  world_.Count("snapshots");
  co_return co_await ReadCheckpoint(response.snapshot().checkpoint());
}

Task<absl::Status> Session::ReadChanges() {
  ChangeCopy copy = scene_.copy;
  auto request = client_.NewRequest<v1::OpenChangesRequest>();
  request.set_since(copy.cursor());
  if (world_.random().OneIn(4)) request.set_wait_seconds(0.05);
  const Call limited =
      call_.Until(world_.now() + (world_.has_faults() ? scene_.job.timeout : absl::Minutes(1)));
  CallerStream stream(dialer_, /*shard=*/0, "OpenChanges", limited);
  stream.Post(request, /*is_last=*/true);
  v1::OpenChangesResponse opened;
  PARAMD_CO_ASSIGN_OR_RETURN(const bool is_open, co_await stream.Receive(opened));
  if (!is_open) co_return Expected(stream.status());
  const v1::ResetCause reset = opened.reset();
  // So few rows are removed here that the shards forget none.
  if (reset == v1::RESET_CAUSE_TOO_OLD || (reset == v1::RESET_CAUSE_UNDONE && scene_.job.has_log)) {
    world_.Require(Broken(kAcknowledgedStays, "a reader of %s must start again: %s",
                          scene_.job.name, v1::ResetCause_Name(reset)));
  }
  if (reset == v1::RESET_CAUSE_UNDONE) world_.Count("readers whose changes were undone");
  if (scene_.job.has_log) owed().step = std::max(owed().step, opened.step());

  copy.Begin(opened);
  v1::ReadChangesRequest read;
  read.set_id(opened.id());
  for (int shard = 0; shard < scene_.plan.shards && !opened.id().empty(); ++shard) {
    v1::ReadChangesResponse response;
    PARAMD_CO_RETURN_IF_ERROR(
        Expected(co_await client_.Read(shard, "ReadChanges", read, response)));
    copy.Add(response);
    if (response.deleted_size() > 0) world_.Count("evictions among changes");
  }
  if (reset == v1::RESET_CAUSE_UNSPECIFIED) world_.Count("changes read");
  v1::Checkpoint state;
  state.set_id("of changes");
  state.set_step(opened.step());
  world_.Require(scene_.checker.SeeCheckpoint(state, copy.Weights(scene_.job)));
  scene_.copy = std::move(copy);
  co_return absl::OkStatus();
}

Task<absl::Status> Session::ReadCheckpoint(const v1::Checkpoint& checkpoint) {
  v1::ReadCheckpointRequest request;
  *request.mutable_checkpoint() = checkpoint;
  for (const v1::TensorSpec& tensor : scene_.spec.tensors()) request.add_tensors(tensor.name());
  for (const v1::Rows& rows : EveryTableOn(scene_.job, 0, 1)) *request.add_lookups() = rows;
  v1::Chunk weights;
  for (int shard = 0; shard < scene_.plan.shards; ++shard) {
    v1::ReadCheckpointResponse response;
    PARAMD_CO_RETURN_IF_ERROR(
        Expected(co_await client_.Read(shard, "ReadCheckpoint", request, response)));
    weights.MergeFrom(response.weights());
  }
  world_.Count("checkpoints read");
  world_.Require(scene_.checker.SeeCheckpoint(checkpoint, weights));
  co_return absl::OkStatus();
}

Task<absl::Status> Session::Extend() {
  auto request = client_.NewRequest<v1::ExtendJobRequest>();
  request.set_worker_id(client_.opened().worker_id());
  *request.add_tensors() = AddedTensorOf(scene_.job);
  request.set_has_initial_values(true);
  v1::ExtendJobResponse response;
  PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Ask("ExtendJob", request, response)));
  client_.Reach(response.cursor());
  client_.LearnLayout(response.layout());
  if (response.send_initial_values()) {
    const Values values = AddedValuesOf(scene_.job);
    v1::WriteHeader header;
    header.mutable_assign()->set_initial(true);
    const absl::Status status = (co_await client_.Write(values, header)).status();
    // Without a log, a recovery may undo the tensor before its values come.
    if (!status.ok()) co_return scene_.job.has_log ? Expected(status) : status;
    world_.Count("extensions");
  }
  owed().has_added_tensor |= scene_.job.has_log;
  co_return absl::OkStatus();
}

Task<absl::Status> Session::Configure() {
  auto request = client_.NewRequest<v1::ConfigureGroupRequest>();
  request.set_worker_id(client_.opened().worker_id());
  request.set_group(kAddedTensor);
  (*request.mutable_optimizer()->mutable_fields())["lr"].set_number_value(kNewRate);
  v1::ConfigureGroupResponse response;
  PARAMD_CO_RETURN_IF_ERROR(Expected(co_await client_.Ask("ConfigureGroup", request, response)));
  client_.Reach(response.cursor());
  world_.Count("configurations");
  owed().has_new_rate |= scene_.job.has_log;
  co_return absl::OkStatus();
}

Task<absl::Status> Session::DeleteJob() {
  const auto request = client_.NewRequest<v1::DeleteJobRequest>();
  owed().must_exist = false;
  v1::DeleteJobResponse response;
  const absl::Status status = Expected(co_await client_.Ask("DeleteJob", request, response));
  // As in the real client.
  if (!scene_.plan.is_mapped() || !absl::IsNotFound(status)) PARAMD_CO_RETURN_IF_ERROR(status);
  owed().is_deleted = true;
  co_return absl::OkStatus();
}

Task<absl::Status> Session::Audit() {
  PARAMD_CO_RETURN_IF_ERROR(co_await Pull());
  PARAMD_CO_RETURN_IF_ERROR(co_await Lookup());
  PARAMD_CO_RETURN_IF_ERROR(co_await AuditSettings());
  if (!scene_.copy.cursor().empty()) PARAMD_CO_RETURN_IF_ERROR(co_await ReadChanges());
  if (scene_.plan.storage == Plan::Storage::kInMemory) co_return absl::OkStatus();
  co_return co_await AuditCheckpoints();
}

Task<absl::Status> Session::AuditSettings() {
  const auto request = client_.NewRequest<v1::DescribeJobRequest>();
  v1::DescribeJobResponse job;
  PARAMD_CO_RETURN_IF_ERROR(co_await client_.Read(0, "DescribeJob", request, job));
  const auto require = [&](bool is_there, const std::string& what) {
    if (is_there) return;
    world_.Require(Broken(kAcknowledgedStays, "%s has lost %s", scene_.job.name, what));
  };
  for (const auto& [name, value] : owed().metrics) {
    require(job.metrics().contains(name) && job.metrics().at(name) >= value, "the metric " + name);
  }
  require(!owed().has_new_rate || job.rates().groups(1).rates(0) == kNewRate, "its new rate");
  const int added = scene_.spec.tensors_size();
  require(!owed().has_added_tensor ||
              (job.tensors_size() > added && !job.tensors(added).awaits_values()),
          "its added tensor");
  co_return absl::OkStatus();
}

Task<absl::Status> Session::AuditCheckpoints() {
  v1::ListCheckpointsRequest request;
  request.set_job(scene_.job.name);
  v1::ListCheckpointsResponse list;
  PARAMD_CO_RETURN_IF_ERROR(co_await client_.Read(0, "ListCheckpoints", request, list));
  std::vector<v1::Checkpoint> checkpoints = scene_.tagged;
  for (const v1::Checkpoint& listed : list.checkpoints()) {
    // Reading them all would take most of a history's time.
    if (!listed.damage().empty() || world_.random().OneIn(3)) checkpoints.push_back(listed);
  }
  for (const v1::Checkpoint& checkpoint : checkpoints) {
    v1::GetCheckpointRequest get;
    get.mutable_name()->set_job(scene_.job.name);
    get.mutable_name()->set_checkpoint(checkpoint.id());
    v1::GetCheckpointResponse found;
    absl::Status status = co_await client_.Read(0, "GetCheckpoint", get, found);
    if (status.ok()) status = co_await ReadCheckpoint(found.checkpoint());
    // A newer one may have pushed it out just now.
    if (status.ok() || (absl::IsNotFound(status) && checkpoint.tag().empty())) continue;
    world_.Require(Broken(kCheckpointIsOneStep, "checkpoint %s of %s cannot be read: %s",
                          checkpoint.id(), scene_.job.name, status.ToString()));
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server::simulation
