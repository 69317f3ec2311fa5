#include "server/following/serving_shards.h"

#include <utility>

#include "client/cpp/transport/grpc_calls.h"
#include "common/base/status.h"

namespace paramd::server {
namespace {

constexpr char kRollPath[] = "/paramd.serving.v1.ServingService/Roll";
constexpr char kStagePath[] = "/paramd.serving.v1.ServingService/Stage";
constexpr char kPublishPath[] = "/paramd.serving.v1.ServingService/Publish";
constexpr absl::Duration kShardTimeout = absl::Seconds(2);

}  // namespace

ServingShards::ServingShards(ServedJobs& own, Executor& executor,
                             const std::shared_ptr<Credentials>& credentials,
                             client::Interrupt interrupt)
    : own_(own),
      executor_(executor),
      interrupt_(std::move(interrupt)),
      addresses_(own.options().peers.size()) {
  addresses_[0] = own.options().advertised_address;
  for (int shard = 1; shard < count(); ++shard) {
    links_.emplace_back(shard, own.options().peers[shard], credentials, client::DataPath::kGrpc);
  }
}

template <class Response, class RequestFor>
std::vector<absl::StatusOr<Response>> ServingShards::AskOthers(
    const char* method, absl::Time deadline, const RequestFor& request_for,
    absl::FunctionRef<void()> meanwhile) const {
  using Event = client::Calls::Event;
  std::vector<Response> responses(links_.size());
  std::vector<absl::StatusOr<Response>> answers(count(), Response());
  client::GrpcCalls calls(interrupt_);
  for (size_t i = 0; i < links_.size(); ++i) {
    calls.Ask(links_[i], method, deadline, request_for(links_[i].shard), responses[i]);
  }
  std::vector<bool> has_event(links_.size());
  size_t unsent = links_.size();
  if (unsent == 0) meanwhile();
  for (size_t left = links_.size(); left > 0;) {
    // Each call ends by its own deadline.
    const absl::StatusOr<Event> event = calls.Next(absl::InfiniteFuture());
    if (!event.ok()) return std::vector<absl::StatusOr<Response>>(count(), event.status());
    const int call = event->call;
    if (event->kind == Event::kReceived) answers[call + 1] = responses[call];
    if (event->kind == Event::kEnded) {
      if (!event->status.ok()) answers[call + 1] = Within("in the follower", event->status);
      --left;
    }
    if (has_event[call]) continue;
    has_event[call] = true;
    if (--unsent == 0) meanwhile();
  }
  return answers;
}

absl::Status ServingShards::Roll(serving::RollRequest request) {
  request.set_follows(own_.options().follows);
  request.mutable_peers()->Assign(own_.options().peers.begin(), own_.options().peers.end());
  request.mutable_addresses()->Assign(addresses_.begin(), addresses_.end());
  const auto request_for = [&](int shard) -> const serving::RollRequest& {
    request.set_shard(shard);
    return request;
  };
  const auto answers =
      AskOthers<serving::RollResponse>(kRollPath, absl::Now() + kShardTimeout, request_for, [] {});
  absl::Status status;
  for (int shard = 1; shard < count(); ++shard) {
    status.Update(answers[shard].status());
    if (answers[shard].ok()) {
      request.set_addresses(shard, addresses_[shard] = answers[shard]->address());
    } else {
      request.add_absent_shards(shard);
    }
  }
  status.Update(own_.Roll(request_for(0)).status());
  return status;
}

absl::StatusOr<serving::StageResponse> ServingShards::Stage(const serving::StageRequest& request) {
  absl::StatusOr<serving::StageResponse> sum;
  const auto answers = AskOthers<serving::StageResponse>(
      kStagePath, absl::InfiniteFuture(), [&](int /*shard*/) -> const auto& { return request; },
      [&] { sum = own_.Stage(request, Call(executor_)); });
  for (const auto& answer : answers) PARAMD_RETURN_IF_ERROR(answer.status());
  PARAMD_RETURN_IF_ERROR(sum.status());
  for (const auto& answer : answers) {
    sum->set_needs_snapshot(sum->needs_snapshot() || answer->needs_snapshot());
    sum->set_ids(sum->ids() + answer->ids());
  }
  return sum;
}

absl::Status ServingShards::Publish(const std::string& job, const std::string& next,
                                    absl::Time current_at) {
  serving::PublishRequest request;
  request.set_job(job);
  request.set_next(next);
  request.set_lag_seconds(absl::ToDoubleSeconds(Now() - current_at));
  const auto answers = AskOthers<serving::PublishResponse>(
      kPublishPath,
      absl::Now() + kShardTimeout, [&](int /*shard*/) -> const auto& { return request; }, [] {});
  own_.Publish(job, next, current_at);
  for (const auto& answer : answers) PARAMD_RETURN_IF_ERROR(answer.status());
  return absl::OkStatus();
}

}  // namespace paramd::server
