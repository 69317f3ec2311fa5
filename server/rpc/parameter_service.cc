// Joins each RPC of service.proto to the part of the server that answers it.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "paramd/v1/service.grpc.pb.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "server/order/whole_write.h"
#include "server/order/write_session.h"
#include "server/rpc/services.h"
#include "server/step/reads.h"

namespace paramd::server {
namespace {

using grpc::ServerContext;
using WriteStream = grpc::ServerReaderWriter<v1::WriteResponse, v1::WriteRequest>;

class ParameterService final : public v1::ParameterService::Service {
 public:
  ParameterService(Node& node, CallGate& gate) : node_(node), gate_(gate) {}

  grpc::Status GetCluster(ServerContext* context, const v1::GetClusterRequest* request,
                          v1::GetClusterResponse* response) override {
    return gate_.Serve(*context, [&](const Call& call) {
      if (request->wait_until_formed() && node_.coordinator() != nullptr) {
        PARAMD_RETURN_IF_ERROR(node_.coordinator()->feed().AwaitFormed(call));
      }
      *response = node_.DescribeCluster();
      return absl::OkStatus();
    });
  }

  grpc::Status OpenJob(ServerContext* context, const v1::OpenJobRequest* request,
                       v1::OpenJobResponse* response) override {
    return Coordinate(*context, [&](Coordinator& coordinator, const Call& call) {
      return coordinator.OpenJob(*request, call, *response);
    });
  }

  grpc::Status CloseWorker(ServerContext* context, const v1::CloseWorkerRequest* request,
                           v1::CloseWorkerResponse* /*response*/) override {
    return Coordinate(*context, [&](Coordinator& coordinator, const Call& call) {
      return coordinator.CloseWorker(*request, call);
    });
  }

  grpc::Status ExtendJob(ServerContext* context, const v1::ExtendJobRequest* request,
                         v1::ExtendJobResponse* response) override {
    return Coordinate(*context, [&](Coordinator& coordinator, const Call& call) {
      return coordinator.ExtendJob(*request, call, *response);
    });
  }

  grpc::Status ConfigureGroup(ServerContext* context, const v1::ConfigureGroupRequest* request,
                              v1::ConfigureGroupResponse* response) override {
    return Coordinate(*context, [&](Coordinator& coordinator, const Call& call) {
      return coordinator.ConfigureGroup(*request, call, *response);
    });
  }

  grpc::Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* /*response*/) override {
    return Coordinate(*context, [&](Coordinator& coordinator, const Call& call) {
      return coordinator.DeleteJob(*request, call);
    });
  }

  grpc::Status ListJobs(ServerContext* context, const v1::ListJobsRequest* /*request*/,
                        v1::ListJobsResponse* response) override {
    return Coordinate(*context, [&](Coordinator& coordinator, const Call& /*call*/) {
      for (std::string& name : coordinator.ListJobs()) response->add_jobs(std::move(name));
      return absl::OkStatus();
    });
  }

  grpc::Status DescribeJob(ServerContext* context, const v1::DescribeJobRequest* request,
                           v1::DescribeJobResponse* response) override {
    return gate_.Serve(*context, [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(const auto job, FindJob(*request));
      PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view,
                              job->AwaitApplied(request->cursor().position(), call));
      PARAMD_RETURN_IF_ERROR(server::DescribeJob(*request, *job, *view.model, *response));
      if (node_.coordinator() == nullptr) return absl::OkStatus();
      if (const auto sequencer = node_.coordinator()->Find(request->job(), response->cursor());
          sequencer.ok()) {
        (*sequencer)->ListWorkers(*response->mutable_workers());
      }
      return absl::OkStatus();
    });
  }

  grpc::Status Push(ServerContext* context, const v1::PushRequest* request,
                    v1::PushResponse* response) override {
    return gate_.Serve(*context, [&](const Call& call) {
      return PushWhole(node_, *request, call, gate_.Unbounded(*context), *response);
    });
  }

  grpc::Status Assign(ServerContext* context, const v1::AssignRequest* request,
                      v1::AssignResponse* response) override {
    return gate_.Serve(
        *context, [&](const Call& call) { return AssignWhole(node_, *request, call, *response); });
  }

  grpc::Status Write(ServerContext* context, WriteStream* stream) override {
    return gate_.Serve(*context, [&](const Call& call) {
      // A sync push may wait longer than a stall, and its step_timeout bounds that.
      const Call patient = gate_.Unbounded(*context);
      WriteSession session(node_.shard(), node_.coordinator());
      PARAMD_RETURN_IF_ERROR(TakeWrite(*context, *stream, session, call, patient));

      v1::WriteResponse response;
      PARAMD_ASSIGN_OR_RETURN(*response.mutable_result(), session.AwaitResult(patient));
      PARAMD_RETURN_IF_ERROR(Send(*context, *stream, response));
      if (!session.weights()) return absl::OkStatus();
      return SendWeights(*context, *stream, *session.weights(), response);
    });
  }

  grpc::Status ResolveWrite(ServerContext* context, const v1::ResolveWriteRequest* request,
                            v1::ResolveWriteResponse* response) override {
    return Sequence(*context, *request, [&](Sequencer& sequencer) {
      PARAMD_ASSIGN_OR_RETURN(const std::optional<v1::WriteResult> result,
                              sequencer.Resolve(request->id(), gate_.Unbounded(*context)));
      if (result) *response->mutable_result() = *result;
      return absl::OkStatus();
    });
  }

  grpc::Status Pull(ServerContext* context, const v1::PullRequest* request,
                    v1::PullResponse* response) override {
    return gate_.Serve(*context, [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(WeightReader reader, OpenWeights(*request, call, *response));
      PARAMD_RETURN_IF_ERROR(reader.CheckFitsOneReply());
      reader.Read(kMaxReplyBytes, *response->mutable_weights());
      return absl::OkStatus();
    });
  }

  grpc::Status PullStream(ServerContext* context, const v1::PullStreamRequest* request,
                          grpc::ServerWriter<v1::PullStreamResponse>* stream) override {
    return gate_.Serve(*context, [&](const Call& call) {
      v1::PullStreamResponse response;
      PARAMD_ASSIGN_OR_RETURN(WeightReader reader, OpenWeights(*request, call, response));
      if (reader.done()) return Send(*context, *stream, response);
      return SendWeights(*context, *stream, reader, response);
    });
  }

  grpc::Status Lookup(ServerContext* context, const v1::LookupRequest* request,
                      v1::LookupResponse* response) override {
    return gate_.Serve(*context, [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view, AwaitWeights(*request, call));
      return LookupRows(*request, view, node_.hello().shard(), *response);
    });
  }

  grpc::Status GetLearningRate(ServerContext* context, const v1::GetLearningRateRequest* request,
                               v1::GetLearningRateResponse* response) override {
    return gate_.Serve(*context, [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(const auto job, FindJob(*request));
      PARAMD_RETURN_IF_ERROR(job->AwaitReceived(request->cursor().position(), call));
      ShardJob::RateQuery query{.count = CountOf(*request), .group = request->group()};
      if (request->has_step()) query.first_step = request->step();
      PARAMD_ASSIGN_OR_RETURN(*response->mutable_rates(), job->Rates(query));
      return absl::OkStatus();
    });
  }

  grpc::Status WatchLearningRate(
      ServerContext* context, const v1::WatchLearningRateRequest* request,
      grpc::ServerWriter<v1::WatchLearningRateResponse>* stream) override {
    return gate_.Serve(*context, [&](const Call& call) -> absl::Status {
      PARAMD_ASSIGN_OR_RETURN(const auto job, FindJob(*request));
      PARAMD_RETURN_IF_ERROR(job->AwaitReceived(request->cursor().position(), call));
      const Call patient = gate_.Unbounded(*context);
      v1::WatchLearningRateResponse response;
      for (int64_t version = 0;;) {
        PARAMD_ASSIGN_OR_RETURN(version,
                                job->AwaitNewRates(version, request->from_step(), patient));
        PARAMD_ASSIGN_OR_RETURN(*response.mutable_rates(), job->Rates({}));
        PARAMD_RETURN_IF_ERROR(Send(*context, *stream, response));
      }
    });
  }

  grpc::Status PreviewSchedule(ServerContext* context, const v1::PreviewScheduleRequest* request,
                               v1::PreviewScheduleResponse* response) override {
    return gate_.Serve(*context, [&](const Call& /*call*/) {
      PARAMD_ASSIGN_OR_RETURN(const ScheduleConfig config,
                              ReadSchedule(request->schedule(), "schedule"));
      PARAMD_ASSIGN_OR_RETURN(
          const std::vector<double> rates,
          PreviewRates(config, request->base_rate(), request->step(), CountOf(*request),
                       {request->metrics().begin(), request->metrics().end()}));
      response->mutable_rates()->Add(rates.begin(), rates.end());
      for (const std::string& warning : config.warnings) response->add_warnings(warning);
      return absl::OkStatus();
    });
  }

  grpc::Status AdvanceTo(ServerContext* context, const v1::AdvanceToRequest* request,
                         v1::AdvanceToResponse* response) override {
    return Sequence(*context, *request, [&](Sequencer& sequencer) {
      PARAMD_ASSIGN_OR_RETURN(*response->mutable_rates(), sequencer.AdvanceTo(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status ReportMetric(ServerContext* context, const v1::ReportMetricRequest* request,
                            v1::ReportMetricResponse* response) override {
    return Sequence(*context, *request, [&](Sequencer& sequencer) {
      PARAMD_ASSIGN_OR_RETURN(*response->mutable_rates(), sequencer.ReportMetric(*request));
      return absl::OkStatus();
    });
  }

 private:
  template <class Request>
  static int64_t CountOf(const Request& request) {
    return request.count() == 0 ? 1 : request.count();
  }

  template <class Handler>
  grpc::Status Coordinate(ServerContext& context, const Handler& handler) {
    return gate_.Serve(context, [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(Coordinator * coordinator, node_.RequireCoordinator());
      return handler(*coordinator, call);
    });
  }

  template <class Request, class Handler>
  grpc::Status Sequence(ServerContext& context, const Request& request, const Handler& handler) {
    return Coordinate(context, [&](Coordinator& coordinator, const Call& /*call*/) {
      PARAMD_ASSIGN_OR_RETURN(const auto sequencer,
                              coordinator.Find(request.job(), request.cursor()));
      return handler(*sequencer);
    });
  }

  template <class Request>
  absl::StatusOr<std::shared_ptr<ShardJob>> FindJob(const Request& request) {
    return node_.shard().Find(request.job(), request.cursor());
  }

  template <class Request>
  absl::StatusOr<ShardJob::View> AwaitWeights(const Request& request, const Call& call) {
    PARAMD_ASSIGN_OR_RETURN(const auto job, FindJob(request));
    return job->AwaitApplied(request.cursor().position(), call);
  }

  template <class Request, class Response>
  absl::StatusOr<WeightReader> OpenWeights(const Request& request, const Call& call,
                                           Response& response) {
    PARAMD_ASSIGN_OR_RETURN(ShardJob::View view, AwaitWeights(request, call));
    response.set_step(view.step);
    return WeightReader::Open(request.selection(), std::move(view.model));
  }

  template <class Stream, class Response>
  absl::Status Send(ServerContext& context, Stream& stream, const Response& response) {
    if (gate_.Transfer(context, [&] { return stream.Write(response); })) return absl::OkStatus();
    return absl::CancelledError("the caller has gone");
  }

  template <class Stream, class Response>
  absl::Status SendWeights(ServerContext& context, Stream& stream, WeightReader& reader,
                           Response& response) {
    while (!reader.done()) {
      reader.Read(kChunkBytes, *response.mutable_weights()->mutable_dense());
      PARAMD_RETURN_IF_ERROR(Send(context, stream, response));
    }
    return absl::OkStatus();
  }

  // Reads a Write stream until this shard has staged its part, or shard 0 has committed.
  absl::Status TakeWrite(ServerContext& context, WriteStream& stream, WriteSession& session,
                         const Call& call, const Call& patient) {
    v1::WriteRequest request;
    const auto read = [&] {
      return gate_.Transfer(context, [&] { return stream.Read(&request); });
    };
    if (!read() || !request.has_header()) return Invalid("a write must start with its header");
    PARAMD_RETURN_IF_ERROR(session.Begin(std::move(*request.mutable_header()), call));
    request.clear_header();

    bool commits = false;
    do {
      if (request.has_header()) return Invalid("a write has only one header");
      PARAMD_RETURN_IF_ERROR(session.Add(request.chunk().dense(), request.chunk().sparse()));
      commits = request.has_commit();
    } while (!commits && read());

    const bool leads = node_.coordinator() != nullptr;
    if (commits && !leads) return node_.RequireCoordinator().status();
    v1::WriteResponse response;
    PARAMD_ASSIGN_OR_RETURN(*response.mutable_staged(), session.Stage());
    if (!leads) return Send(context, stream, response);
    if (!commits) return Invalid("the stream ended without a commit, so nothing was written");
    if (session.waits_for_other_workers()) {
      response.mutable_waiting();
      PARAMD_RETURN_IF_ERROR(Send(context, stream, response));
    }
    return session.Commit(request.commit(), patient);
  }

  Node& node_;
  CallGate& gate_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeParameterService(Node& node, CallGate& gate) {
  return std::make_unique<ParameterService>(node, gate);
}

}  // namespace paramd::server
