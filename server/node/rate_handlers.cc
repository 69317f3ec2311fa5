// Answers the calls that read learning rates.
#include "server/node/handlers.h"

namespace paramd::server {
namespace {

// Evaluating so many steps may take too long for the few threads that serve calls.
constexpr int64_t kManySteps = 1000;

template <class Request>
int64_t CountOf(const Request& request) {
  return request.count() == 0 ? 1 : request.count();
}

// Waits for the request, and then for the records that its cursor asks for.
template <class Request>
Task<absl::StatusOr<std::shared_ptr<ShardJob>>> AwaitJob(Replica& replica, Stream& stream,
                                                         Request& request, const Call& call) {
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, request));
  PARAMD_CO_ASSIGN_OR_RETURN(auto job, replica.shard().Find(request.job(), request.cursor()));
  PARAMD_CO_RETURN_IF_ERROR(co_await job->AwaitReceived(request.cursor().position(), call));
  co_return job;
}

}  // namespace

Task<absl::Status> ServeGetLearningRate(Replica& replica, ServerStream& stream, const Call& call) {
  v1::GetLearningRateRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, co_await AwaitJob(replica, stream, request, call));
  RateQuery query{.count = CountOf(request), .group = request.group()};
  if (request.has_step()) query.first_step = request.step();
  if (query.count > kManySteps) co_await call.executor().SwitchTo(Lane::kApply);
  v1::GetLearningRateResponse response;
  PARAMD_CO_ASSIGN_OR_RETURN(*response.mutable_rates(), job->Rates(query));
  co_return co_await stream.Send(response, Stream::Flush::kWithStatus);
}

Task<absl::Status> ServeWatchLearningRate(Replica& replica, ServerStream& stream,
                                          const Call& call) {
  v1::WatchLearningRateRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, co_await AwaitJob(replica, stream, request, call));
  const Call unbounded = call.Unbounded();
  v1::WatchLearningRateResponse response;
  for (int64_t version = 0;;) {
    PARAMD_CO_ASSIGN_OR_RETURN(
        version, co_await job->AwaitNewRates(version, request.from_step(), unbounded));
    PARAMD_CO_ASSIGN_OR_RETURN(*response.mutable_rates(), job->Rates({}));
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(response));
  }
}

Task<absl::Status> ServePreviewSchedule(Replica& /*replica*/, ServerStream& stream,
                                        const Call& call) {
  v1::PreviewScheduleRequest request;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, request));
  if (CountOf(request) > kManySteps || request.metrics_size() > kManySteps) {
    co_await call.executor().SwitchTo(Lane::kApply);
  }
  PARAMD_CO_ASSIGN_OR_RETURN(const ScheduleConfig config,
                             ReadSchedule(request.schedule(), "schedule"));
  const std::vector<double> metrics(request.metrics().begin(), request.metrics().end());
  PARAMD_CO_ASSIGN_OR_RETURN(
      const std::vector<double> rates,
      PreviewRates(config, request.base_rate(), request.step(), CountOf(request), metrics));
  v1::PreviewScheduleResponse response;
  response.mutable_rates()->Add(rates.begin(), rates.end());
  for (const std::string& warning : config.warnings) response.add_warnings(warning);
  co_return co_await stream.Send(response, Stream::Flush::kWithStatus);
}

}  // namespace paramd::server
