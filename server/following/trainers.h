#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "paramd/client.h"
#include "paramd/v1/service.pb.h"
#include "server/serving/change_source.h"

namespace paramd::server {

// A follower's calls to the cluster that it follows. They block. Thread-safe.
class Trainers final : public ChangeSource {
 public:
  // The trainers keep their copy of the changes for as long as it lasts.
  using Changes = std::shared_ptr<const v1::OpenChangesResponse>;

  Trainers(std::string addresses, ClientCredentials credentials)
      : addresses_(std::move(addresses)), credentials_(std::move(credentials)) {}

  absl::StatusOr<std::vector<std::string>> ListJobs();
  absl::StatusOr<Changes> Open(const v1::OpenChangesRequest& request);
  // At the step of the changes.
  absl::StatusOr<v1::Rates> RatesAt(const std::string& job, const v1::OpenChangesResponse& changes);
  absl::Status Read(const v1::OpenChangesResponse& changes, int part, Take take) override;

  // Ends all calls, now and later.
  void Interrupt() { is_interrupted_ = true; }
  absl::Status interruption() const;

 private:
  using Cluster = std::shared_ptr<const client::Cluster>;

  absl::StatusOr<Cluster> Connect();
  absl::Status Ask(const char* method, const google::protobuf::Message& request,
                   google::protobuf::Message& response);
  // Passes the outcome on. If it is that of a shard that is away, the next call connects anew,
  // since the cluster may come back with other shards.
  absl::Status Note(absl::Status outcome);

  const std::string addresses_;
  const ClientCredentials credentials_;
  std::atomic<bool> is_interrupted_ = false;
  absl::Mutex mu_;
  Cluster cluster_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
