#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tests/support/thread_cluster.h"

namespace paramd::server {

// Weights or gradients, by name.
struct Values {
  bool operator==(const Values&) const = default;

  std::map<std::string, std::vector<float>> dense;
  std::map<std::string, std::map<int64_t, std::vector<float>>> tables;
};

// A client of a ThreadCluster. It retries through restarts. Not thread-safe.
class ThreadWorker {
 public:
  // `form` is a job's configuration in JSON, to which `shapes` adds the dense tensors.
  static v1::OpenJobRequest Request(const std::string& form,
                                    const std::map<std::string, std::vector<int64_t>>& shapes);
  static absl::StatusOr<ThreadWorker> Open(ThreadCluster& cluster,
                                           const v1::OpenJobRequest& request);

  // `header` gives the kind of write, and its options.
  absl::StatusOr<v1::WriteResult> Write(const Values& values, v1::WriteHeader header = {});
  // Stages a push on every shard, and goes before the commit.
  absl::Status Abandon(const Values& values);
  // All tensors, and all rows that have been written.
  absl::StatusOr<Values> Read();

  absl::StatusOr<v1::Checkpoint> Checkpoint(const std::string& tag);
  absl::StatusOr<Values> Read(const v1::Checkpoint& checkpoint);

  static constexpr char kJob[] = "job";

 private:
  explicit ThreadWorker(ThreadCluster& cluster) : cluster_(&cluster) {}

  absl::StatusOr<v1::WriteResult> Send(const Values& values, v1::WriteHeader header, bool commits);

  ThreadCluster* cluster_;
  v1::OpenJobResponse opened_;
  v1::Progress seen_;
  int64_t sequence_ = 0;
};

// Adds a shard's part of `values` to a write.
void CutPart(const Values& values, const JobLayout& layout, int shard, v1::WriteHeader& header,
             v1::Chunk& chunk);

}  // namespace paramd::server
