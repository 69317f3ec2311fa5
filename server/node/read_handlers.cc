// Answers the calls that read weights.
#include "common/base/limits.h"
#include "server/node/handlers.h"
#include "server/node/send_weights.h"

namespace paramd::server {
namespace {

// Waits for the request, and then for the weights that its cursor asks for.
template <class Request>
Task<absl::StatusOr<ShardJob::View>> AwaitWeights(Replica& replica, Stream& stream,
                                                  Request& request, const Call& call) {
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, request));
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, replica.shard().Find(request.job(), request.cursor()));
  co_return co_await job->AwaitApplied(request.cursor().position(), call);
}

}  // namespace

Task<absl::Status> ServePull(Replica& replica, ServerStream& stream, const Call& call) {
  v1::PullRequest request;
  v1::PullResponse response;
  {
    PARAMD_CO_ASSIGN_OR_RETURN(ShardJob::View view,
                               co_await AwaitWeights(replica, stream, request, call));
    response.set_step(view.step);
    response.set_position(view.position);
    PARAMD_CO_ASSIGN_OR_RETURN(WeightReader reader,
                               WeightReader::Open(request.selection(), std::move(view.model),
                                                  &replica.shard().resources().memory));
    PARAMD_CO_RETURN_IF_ERROR(reader.CheckFitsOneReply());
    reader.Read(kMaxReplyBytes, *response.mutable_weights());
  }
  co_return co_await stream.Send(response, Stream::Flush::kWithStatus);
}

Task<absl::Status> ServePullStream(Replica& replica, ServerStream& stream, const Call& call) {
  v1::PullStreamRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(ShardJob::View view,
                             co_await AwaitWeights(replica, stream, request, call));
  v1::PullStreamResponse fields;
  fields.set_step(view.step);
  fields.set_position(view.position);
  WeightSource source;
  PARAMD_CO_ASSIGN_OR_RETURN(source.tensors,
                             WeightReader::Open(request.selection(), std::move(view.model),
                                                &replica.shard().resources().memory));
  const WeightMessages messages{v1::PullStreamResponse::kWeightsFieldNumber, fields, fields};
  co_return co_await SendWeights(replica, stream, source, messages);
}

Task<absl::Status> ServeLookupStream(Replica& replica, ServerStream& stream, const Call& call) {
  v1::LookupStreamResponse fields;
  WeightSource source;
  {
    v1::LookupStreamRequest request;
    PARAMD_CO_ASSIGN_OR_RETURN(ShardJob::View view,
                               co_await AwaitWeights(replica, stream, request, call));
    fields.set_step(view.step);
    fields.set_position(view.position);
    v1::LookupHeader header;
    header.set_average(request.average());
    header.set_type(request.type());
    for (const v1::Rows& rows : request.tables()) {
      header.set_ids(header.ids() + std::ssize(rows.ids()) / int64_t{sizeof(int64_t)});
    }
    PARAMD_CO_ASSIGN_OR_RETURN(source.rows, RowReader::Open(header, std::move(view.model),
                                                            replica.shard().resources().partition));
    PARAMD_CO_RETURN_IF_ERROR(source.rows->Add(request.tables()));
  }
  const WeightMessages messages{v1::LookupStreamResponse::kWeightsFieldNumber, fields, fields};
  co_return co_await SendWeights(replica, stream, source, messages);
}

Task<absl::Status> ServeLookup(Replica& replica, ServerStream& stream, const Call& call) {
  v1::LookupRequest request;
  MessageWriter response;
  {
    PARAMD_CO_ASSIGN_OR_RETURN(const ShardJob::View view,
                               co_await AwaitWeights(replica, stream, request, call));
    if (view.model->MayUseDisk()) co_await call.executor().SwitchTo(Lane::kRows);
    PARAMD_CO_RETURN_IF_ERROR(
        LookupRows(request, view, replica.shard().resources().partition, response));
  }
  co_return co_await stream.Write(response, Stream::Flush::kWithStatus);
}

Task<absl::Status> ServeScanRows(Replica& replica, ServerStream& stream, const Call& call) {
  v1::ScanRowsRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(const ShardJob::View view,
                             co_await AwaitWeights(replica, stream, request, call));
  const SendRows send = [&](const v1::ScanRowsResponse& rows) { return stream.Send(rows); };
  co_return co_await ScanRows(request, view, call.executor(), send);
}

}  // namespace paramd::server
