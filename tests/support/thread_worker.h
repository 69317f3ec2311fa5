#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tests/support/model_client.h"
#include "tests/support/thread_cluster.h"

namespace paramd::server {

// A client of a ThreadCluster whose calls block. It retries through restarts. Not thread-safe.
class ThreadWorker {
 public:
  // The arguments are those of MakeSpec.
  static v1::OpenJobRequest Request(const std::string& form,
                                    const std::map<std::string, std::vector<int64_t>>& shapes);
  static absl::StatusOr<ThreadWorker> Open(ThreadCluster& cluster,
                                           const v1::OpenJobRequest& request);

  // `header` gives the kind of write, and its options.
  absl::StatusOr<v1::WriteResult> Write(const Values& values, v1::WriteHeader header = {});
  // Stages a push on every shard, and goes before the commit.
  absl::Status Abandon(const Values& values) { return Block(client_.Abandon(values)); }
  // All tensors, and all rows that have been written.
  absl::StatusOr<Values> Read();
  // Any unary method of shard 0.
  absl::Status Ask(std::string_view method, const google::protobuf::Message& request,
                   google::protobuf::Message& response);

  absl::StatusOr<v1::Checkpoint> Checkpoint(const std::string& tag);
  absl::StatusOr<Values> Read(const v1::Checkpoint& checkpoint);

  static constexpr char kJob[] = "job";

 private:
  explicit ThreadWorker(ThreadCluster& cluster)
      : client_(cluster, Call(cluster.executor()), absl::Seconds(60)) {}

  ModelClient client_;
};

}  // namespace paramd::server
