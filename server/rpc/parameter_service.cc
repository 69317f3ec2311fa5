// Joins each RPC of service.proto to the part of the server that answers it.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "paramd/v1/service.grpc.pb.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "server/config/state_schema.h"
#include "server/order/random_id.h"
#include "server/order/saved_schedules.h"
#include "server/order/whole_write.h"
#include "server/rpc/services.h"
#include "server/rpc/streams.h"
#include "server/step/reads.h"

namespace paramd::server {
namespace {

using grpc::ServerContext;

absl::StatusOr<v1::GetCheckpointResponse> ForReaders(const store::Manifest& manifest,
                                                     bool with_state, Node& node) {
  v1::GetCheckpointResponse response;
  *response.mutable_checkpoint() = manifest.checkpoint();
  *response.mutable_layout() = manifest.state().layout();
  *response.mutable_awaiting_values() = manifest.state().awaiting_values();
  if (!with_state) return response;
  PARAMD_ASSIGN_OR_RETURN(
      const JobConfig config,
      JobConfig::Read(response.layout().spec(), node.shard().resources().backend));
  v1::StateSchema& schema = *response.mutable_schema() = StateSchemaOf(config);
  PARAMD_ASSIGN_OR_RETURN(*schema.mutable_schedules(), SaveSchedules(manifest.state(), config));
  return response;
}

absl::StatusOr<std::shared_ptr<const store::Manifest>> TakeSnapshot(
    const v1::OpenSnapshotRequest& request, Coordinator& coordinator, const Call& call) {
  if (!request.checkpoint().empty()) {
    v1::CheckpointName name;
    name.set_job(request.job());
    name.set_checkpoint(request.checkpoint());
    return coordinator.checkpointer().Pin(name, call);
  }
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer,
                          coordinator.jobs().Find(request.job(), request.cursor()));
  if (request.average()) {
    PARAMD_ASSIGN_OR_RETURN(const auto model, sequencer->job()->model());
    PARAMD_RETURN_IF_ERROR(model->config.CheckHasAverage());
  }
  return coordinator.checkpointer().OpenSnapshot(
      *sequencer, request.has_only() ? &request.only() : nullptr, call);
}

class ParameterService final : public v1::ParameterService::Service {
 public:
  ParameterService(Node& node, CallGate& gate) : node_(node), gate_(gate) {
    ServeRaw(Writes("Write"), ServeWrite);
    ServeRaw(Reads("PullStream"), ServePullStream);
    ServeRaw(Reads("Lookup"), ServeLookup);
  }

  grpc::Status GetCluster(ServerContext* context, const v1::GetClusterRequest* request,
                          v1::GetClusterResponse* response) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& call) {
      if (request->wait_until_formed() && node_.coordinator() != nullptr) {
        PARAMD_RETURN_IF_ERROR(node_.coordinator()->feed().AwaitFormed(call));
      }
      *response = node_.DescribeCluster();
      return absl::OkStatus();
    });
  }

  grpc::Status OpenJob(ServerContext* context, const v1::OpenJobRequest* request,
                       v1::OpenJobResponse* response) override {
    const bool observes = request->role() == v1::ROLE_OBSERVER;
    return Coordinate(*context, observes ? Reads(__func__) : Writes(__func__),
                      [&](Coordinator& coordinator, const Call& call) {
                        return coordinator.OpenJob(*request, call, *response);
                      });
  }

  grpc::Status RenewLease(ServerContext* context, const v1::RenewLeaseRequest* request,
                          v1::RenewLeaseResponse* /*response*/) override {
    const bool observes = request->membership().role() == v1::ROLE_OBSERVER &&
                          IsObserverId(request->membership().worker_id());
    return Sequence(*context, observes ? Reads(__func__) : Writes(__func__), *request,
                    [&](Sequencer& sequencer, const Call& /*call*/) {
                      return sequencer.Renew(request->membership());
                    });
  }

  grpc::Status CloseWorker(ServerContext* context, const v1::CloseWorkerRequest* request,
                           v1::CloseWorkerResponse* /*response*/) override {
    const bool observes = IsObserverId(request->worker_id());
    return Coordinate(*context, observes ? Reads(__func__) : Writes(__func__),
                      [&](Coordinator& coordinator, const Call& call) {
                        return coordinator.CloseWorker(*request, call);
                      });
  }

  grpc::Status ExtendJob(ServerContext* context, const v1::ExtendJobRequest* request,
                         v1::ExtendJobResponse* response) override {
    return Coordinate(*context, Writes(__func__), [&](Coordinator& coordinator, const Call& call) {
      return coordinator.ExtendJob(*request, call, *response);
    });
  }

  grpc::Status ConfigureGroup(ServerContext* context, const v1::ConfigureGroupRequest* request,
                              v1::ConfigureGroupResponse* response) override {
    return Coordinate(*context, Writes(__func__), [&](Coordinator& coordinator, const Call& call) {
      return coordinator.ConfigureGroup(*request, call, *response);
    });
  }

  grpc::Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* /*response*/) override {
    return Coordinate(*context, Writes(__func__), [&](Coordinator& coordinator, const Call& call) {
      return coordinator.DeleteJob(*request, call);
    });
  }

  grpc::Status AcceptLoss(ServerContext* context, const v1::AcceptLossRequest* request,
                          v1::AcceptLossResponse* response) override {
    return Coordinate(*context, Writes(__func__), [&](Coordinator& coordinator, const Call& call) {
      return coordinator.recovery().AcceptLoss(request->job(), call, *response);
    });
  }

  grpc::Status ListJobs(ServerContext* context, const v1::ListJobsRequest* /*request*/,
                        v1::ListJobsResponse* response) override {
    return Coordinate(*context, Reads(__func__),
                      [&](Coordinator& coordinator, const Call& /*call*/) {
                        for (std::string& name : coordinator.jobs().Names())
                          response->add_jobs(std::move(name));
                        return absl::OkStatus();
                      });
  }

  grpc::Status DescribeJob(ServerContext* context, const v1::DescribeJobRequest* request,
                           v1::DescribeJobResponse* response) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& call) {
      return node_.DescribeJob(*request, call, *response);
    });
  }

  grpc::Status Push(ServerContext* context, const v1::PushRequest* request,
                    v1::PushResponse* response) override {
    return gate_.Serve(*context, Writes(__func__), [&](const Call& call) {
      absl::Status status = PushWhole(node_, *request, call, gate_.Unbounded(*context), *response);
      gate_.traffic().CountPush(status, response->result());
      return Counted(*request, *response, status);
    });
  }

  grpc::Status Assign(ServerContext* context, const v1::AssignRequest* request,
                      v1::AssignResponse* response) override {
    return gate_.Serve(*context, Writes(__func__), [&](const Call& call) {
      return Counted(*request, *response, AssignWhole(node_, *request, call, *response));
    });
  }

  grpc::Status ResolveWrite(ServerContext* context, const v1::ResolveWriteRequest* request,
                            v1::ResolveWriteResponse* response) override {
    return Sequence(*context, Writes(__func__), *request,
                    [&](Sequencer& sequencer, const Call& /*call*/) {
                      const Call patient = gate_.Unbounded(*context);
                      PARAMD_ASSIGN_OR_RETURN(const std::optional<v1::WriteResult> result,
                                              sequencer.Resolve(request->id(), patient));
                      if (!result) return absl::OkStatus();
                      return sequencer.Acknowledge(request->id().worker_id(), request->seen(),
                                                   patient, *response->mutable_result() = *result);
                    });
  }

  grpc::Status Pull(ServerContext* context, const v1::PullRequest* request,
                    v1::PullResponse* response) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(ShardJob::View view, AwaitWeights(node_, *request, call));
      response->set_step(view.step);
      response->set_position(view.position);
      PARAMD_ASSIGN_OR_RETURN(WeightReader reader,
                              WeightReader::Open(request->selection(), std::move(view.model)));
      PARAMD_RETURN_IF_ERROR(reader.CheckFitsOneReply());
      reader.Read(kMaxReplyBytes, *response->mutable_weights());
      return Counted(*request, *response, absl::OkStatus());
    });
  }

  grpc::Status ScanRows(ServerContext* context, const v1::ScanRowsRequest* request,
                        grpc::ServerWriter<v1::ScanRowsResponse>* stream) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view, AwaitWeights(node_, *request, call));
      return server::ScanRows(*request, view, [&](const auto& response) {
        return Send(gate_, *context, *stream, response);
      });
    });
  }

  grpc::Status CreateCheckpoint(ServerContext* context, const v1::CreateCheckpointRequest* request,
                                v1::CreateCheckpointResponse* response) override {
    return Coordinate(*context, Writes(__func__), [&](Coordinator& coordinator, const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(const auto sequencer,
                              coordinator.jobs().Find(request->job(), request->cursor()));
      PARAMD_ASSIGN_OR_RETURN(
          *response->mutable_checkpoint(),
          coordinator.checkpointer().Create(sequencer, Purpose::kUser, request->tag(), call));
      return absl::OkStatus();
    });
  }

  grpc::Status ListCheckpoints(ServerContext* context, const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return Coordinate(*context, Reads(__func__),
                      [&](Coordinator& coordinator, const Call& /*call*/) {
                        return coordinator.checkpointer().List(request->job(), *response);
                      });
  }

  grpc::Status GetCheckpoint(ServerContext* context, const v1::GetCheckpointRequest* request,
                             v1::GetCheckpointResponse* response) override {
    return Coordinate(
        *context, Reads(__func__), [&](Coordinator& coordinator, const Call& /*call*/) {
          PARAMD_ASSIGN_OR_RETURN(const store::Manifest manifest,
                                  coordinator.checkpointer().Find(request->name()));
          PARAMD_ASSIGN_OR_RETURN(*response, ForReaders(manifest, request->state(), node_));
          return absl::OkStatus();
        });
  }

  grpc::Status ReadCheckpoint(ServerContext* context, const v1::ReadCheckpointRequest* request,
                              grpc::ServerWriter<v1::ReadCheckpointResponse>* stream) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& /*call*/) {
      return node_.checkpoint_reads().Read(
          *request, [&](const auto& response) { return Send(gate_, *context, *stream, response); });
    });
  }

  grpc::Status DeleteCheckpoint(ServerContext* context, const v1::DeleteCheckpointRequest* request,
                                v1::DeleteCheckpointResponse* /*response*/) override {
    return Coordinate(*context, Writes(__func__), [&](Coordinator& coordinator, const Call& call) {
      return coordinator.checkpointer().Delete(request->name(), call);
    });
  }

  grpc::Status OpenSnapshot(ServerContext* context, const v1::OpenSnapshotRequest* request,
                            grpc::ServerWriter<v1::OpenSnapshotResponse>* stream) override {
    return Coordinate(*context, Reads(__func__),
                      [&](Coordinator& coordinator, const Call& /*call*/) {
                        const Call patient = gate_.Unbounded(*context);
                        PARAMD_ASSIGN_OR_RETURN(const auto snapshot,
                                                TakeSnapshot(*request, coordinator, patient));
                        v1::OpenSnapshotResponse response;
                        PARAMD_ASSIGN_OR_RETURN(*response.mutable_snapshot(),
                                                ForReaders(*snapshot, request->state(), node_));
                        PARAMD_RETURN_IF_ERROR(Send(gate_, *context, *stream, response));
                        return patient.Sleep(patient.deadline() - absl::Now());
                      });
  }

  grpc::Status GetLearningRate(ServerContext* context, const v1::GetLearningRateRequest* request,
                               v1::GetLearningRateResponse* response) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& call) {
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
    return gate_.Serve(*context, Reads(__func__), [&](const Call& call) -> absl::Status {
      PARAMD_ASSIGN_OR_RETURN(const auto job, FindJob(*request));
      PARAMD_RETURN_IF_ERROR(job->AwaitReceived(request->cursor().position(), call));
      const Call patient = gate_.Unbounded(*context);
      v1::WatchLearningRateResponse response;
      for (int64_t version = 0;;) {
        PARAMD_ASSIGN_OR_RETURN(version,
                                job->AwaitNewRates(version, request->from_step(), patient));
        PARAMD_ASSIGN_OR_RETURN(*response.mutable_rates(), job->Rates({}));
        PARAMD_RETURN_IF_ERROR(Send(gate_, *context, *stream, response));
      }
    });
  }

  grpc::Status PreviewSchedule(ServerContext* context, const v1::PreviewScheduleRequest* request,
                               v1::PreviewScheduleResponse* response) override {
    return gate_.Serve(*context, Reads(__func__), [&](const Call& /*call*/) {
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

  grpc::Status AwaitPeers(ServerContext* context, const v1::AwaitPeersRequest* request,
                          v1::AwaitPeersResponse* /*response*/) override {
    return Coordinate(
        *context, Writes(__func__), [&](Coordinator& coordinator, const Call& /*call*/) {
          PARAMD_ASSIGN_OR_RETURN(const auto sequencer,
                                  coordinator.jobs().Find(request->job(), request->cursor()));
          return sequencer->AwaitPeers(request->worker_id(),
                                       coordinator.feed().UnlessAway(gate_.Unbounded(*context)));
        });
  }

  grpc::Status AdvanceTo(ServerContext* context, const v1::AdvanceToRequest* request,
                         v1::AdvanceToResponse* response) override {
    return Sequence(
        *context, Writes(__func__), *request, [&](Sequencer& sequencer, const Call& call) {
          PARAMD_RETURN_IF_ERROR(sequencer.AwaitWritable(call));
          PARAMD_ASSIGN_OR_RETURN(*response->mutable_rates(), sequencer.AdvanceTo(*request));
          return sequencer.AwaitDurable(response->rates().cursor().position(), call);
        });
  }

  grpc::Status ReportMetric(ServerContext* context, const v1::ReportMetricRequest* request,
                            v1::ReportMetricResponse* response) override {
    return Sequence(
        *context, Writes(__func__), *request, [&](Sequencer& sequencer, const Call& call) {
          PARAMD_RETURN_IF_ERROR(sequencer.AwaitWritable(call));
          PARAMD_ASSIGN_OR_RETURN(*response->mutable_rates(), sequencer.ReportMetric(*request));
          return sequencer.AwaitDurable(response->rates().cursor().position(), call);
        });
  }

 private:
  // Replaces a generated handler, as the generated WithStreamedUnaryMethod does. On the wire, any
  // call is a stream in both directions.
  void ServeRaw(Method method, decltype(&ServeWrite) serve) {
    const auto handle = [method, serve](ParameterService* service, ServerContext* context,
                                        RawStream* stream) {
      return service->gate_.Serve(*context, method, [&](const Call& call) {
        return serve(service->node_, service->gate_, *context, *stream, call);
      });
    };
    const auto* described = v1::WriteRequest::descriptor()->file()->service(0);
    MarkMethodStreamed(described->FindMethodByName(std::string(method.name))->index(),
                       new grpc::internal::BidiStreamingHandler<ParameterService, grpc::ByteBuffer,
                                                                grpc::ByteBuffer>(handle, this));
  }

  template <class Request>
  static int64_t CountOf(const Request& request) {
    return request.count() == 0 ? 1 : request.count();
  }

  // For the unary calls that carry weights.
  absl::Status Counted(const google::protobuf::Message& request,
                       const google::protobuf::Message& response, absl::Status status) {
    gate_.traffic().CountReceived(request.ByteSizeLong());
    if (status.ok()) gate_.traffic().CountSent(response.ByteSizeLong());
    return status;
  }

  template <class Handler>
  grpc::Status Coordinate(ServerContext& context, Method method, const Handler& handler) {
    return gate_.Serve(context, method, [&](const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(Coordinator * coordinator, node_.RequireCoordinator());
      return handler(*coordinator, call);
    });
  }

  template <class Request, class Handler>
  grpc::Status Sequence(ServerContext& context, Method method, const Request& request,
                        const Handler& handler) {
    return Coordinate(context, method, [&](Coordinator& coordinator, const Call& call) {
      PARAMD_ASSIGN_OR_RETURN(const auto sequencer,
                              coordinator.jobs().Find(request.job(), request.cursor()));
      return handler(*sequencer, call);
    });
  }

  template <class Request>
  absl::StatusOr<std::shared_ptr<ShardJob>> FindJob(const Request& request) {
    return node_.shard().Find(request.job(), request.cursor());
  }

  Node& node_;
  CallGate& gate_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeParameterService(Node& node, CallGate& gate) {
  return std::make_unique<ParameterService>(node, gate);
}

}  // namespace paramd::server
