#include "server/following/trainers.h"

#include <utility>

#include "client/cpp/data/change_call.h"
#include "client/cpp/session/cluster.h"
#include "common/base/status.h"

namespace paramd::server {
namespace {

// Short, since the follower tries again by itself, and meanwhile can say what is wrong.
constexpr absl::Duration kTrainerTimeout = absl::Seconds(3);

}  // namespace

absl::Status Trainers::interruption() const {
  return is_interrupted_ ? absl::CancelledError("the server is stopping") : absl::OkStatus();
}

absl::StatusOr<Trainers::Cluster> Trainers::Connect() {
  PARAMD_RETURN_IF_ERROR(interruption());
  {
    const absl::MutexLock lock(&mu_);
    if (cluster_ != nullptr) return cluster_;
  }
  ClientOptions options{.timeout = kTrainerTimeout,
                        .interrupt = [this] { return interruption(); },
                        .credentials = credentials_,
                        .log = [](const std::string& /*line*/) {}};
  PARAMD_ASSIGN_OR_RETURN(Cluster cluster,
                          client::Cluster::Connect(addresses_, std::move(options)));
  const absl::MutexLock lock(&mu_);
  return cluster_ = std::move(cluster);
}

absl::Status Trainers::Note(absl::Status outcome) {
  if (absl::IsUnavailable(outcome) || absl::IsDeadlineExceeded(outcome)) {
    const absl::MutexLock lock(&mu_);
    // One with a map finds its nodes by itself, though the given ones have all gone.
    if (cluster_ != nullptr && !cluster_->knows_its_nodes()) cluster_ = nullptr;
  }
  return outcome;
}

absl::Status Trainers::Ask(const char* method, const google::protobuf::Message& request,
                           google::protobuf::Message& response) {
  PARAMD_ASSIGN_OR_RETURN(const Cluster cluster, Connect());
  return Note(cluster->AskOnce(method, {{0, &request, &response}}, {cluster->Deadline()}));
}

absl::StatusOr<std::vector<std::string>> Trainers::ListJobs() {
  v1::ListJobsResponse response;
  PARAMD_RETURN_IF_ERROR(Ask("ListJobs", v1::ListJobsRequest(), response));
  return std::vector<std::string>(response.jobs().begin(), response.jobs().end());
}

absl::StatusOr<Trainers::Changes> Trainers::Open(const v1::OpenChangesRequest& request) {
  PARAMD_ASSIGN_OR_RETURN(Cluster cluster, Connect());
  const auto call = std::make_shared<client::ChangeCall>(std::move(cluster));
  PARAMD_RETURN_IF_ERROR(Note(call->Open(request)));
  return Changes(call, &call->opened());
}

absl::StatusOr<v1::Rates> Trainers::RatesAt(const std::string& job,
                                            const v1::OpenChangesResponse& changes) {
  v1::GetLearningRateRequest request;
  request.set_job(job);
  *request.mutable_cursor() = changes.cursor();
  request.set_step(changes.step());
  v1::GetLearningRateResponse response;
  absl::Status status = Ask("GetLearningRate", request, response);
  // A job forgets old rates, and a snapshot may take long. The next changes bring their own.
  request.clear_step();
  if (absl::IsOutOfRange(status)) status = Ask("GetLearningRate", request, response);
  PARAMD_RETURN_IF_ERROR(status);
  return response.rates();
}

absl::Status Trainers::Read(const v1::OpenChangesResponse& changes, int part, Take take) {
  PARAMD_ASSIGN_OR_RETURN(const Cluster cluster, Connect());
  if (cluster->shard_count() != changes.layout().shard_count()) {
    return Note(absl::UnavailableError("the number of its shards has changed"));
  }
  client::ChangeScan scan(cluster, changes.id(), part);
  while (true) {
    const absl::StatusOr<const v1::ReadChangesResponse*> answer = scan.Next();
    PARAMD_RETURN_IF_ERROR(Note(answer.status()));
    if (*answer == nullptr) return absl::OkStatus();
    PARAMD_RETURN_IF_ERROR(take(**answer));
  }
}

}  // namespace paramd::server
