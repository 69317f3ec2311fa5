#pragma once

// The paramd client.
//
//   absl::StatusOr<paramd::Client> client = paramd::Client::Connect("127.0.0.1:7070");
//   absl::StatusOr<paramd::Job> job = client->OpenJob(
//       "run-1", {.config = R"({"optimizer": {"type": "adan", "lr": 1e-3}})",
//                 .dense = {{"w", {2, 3}, weights}}});
//   job->PushPull({.dense = {{"w", gradient}}}, {{"w", weights}});

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "paramd/job.h"
#include "paramd/types.h"

namespace paramd {

namespace client {
class Cluster;
}

struct ClientOptions {
  // For each call, with its retries.
  absl::Duration timeout = absl::Seconds(30);
  // A thread that waits calls this about 20 times a second. An error ends its call.
  std::function<absl::Status()> interrupt = {};
};

enum class IfExists { kResume, kError, kReplace };
enum class Role { kWorker, kObserver };

struct JobOptions {
  // JSON with "optimizer", "schedule", "groups", "tables", "mode" and "seed". Leave it and `dense`
  // empty to join by name.
  std::string config = {};
  // The first worker's values win.
  std::vector<NewTensor> dense = {};
  IfExists if_exists = IfExists::kResume;
  // Names one launch, so that only the first of its ranks replaces the job.
  std::string run_id = {};
  Role role = Role::kWorker;
  // Fences the worker that had the rank. In a sync job the default is the lowest free one.
  std::optional<int> rank = std::nullopt;
  int64_t start_step = 0;
  // How long a push waits for the other ranks.
  absl::Duration step_timeout = absl::Seconds(600);
  // For gradients, and for pulls and lookups. Assignments always travel as float32.
  WireType push_type = WireType::kFloat32;
  WireType pull_type = WireType::kFloat32;
};

struct SchedulePreview {
  // A JSON object.
  std::string schedule = {};
  double base_rate = 1;
  int64_t step = 0;
  int64_t count = 1;
  // For a plateau: metric i is reported between steps i and i + 1.
  std::vector<double> metrics = {};
};

struct PreviewedRates {
  std::vector<double> rates;
  std::vector<std::string> warnings;
};

// Connections to the shards of one cluster. Copies share them. Thread-safe. In a process that was
// forked after connecting, every call fails.
class Client {
 public:
  // `addresses` is HOST:PORT of any shard, or of several with commas between. The rest are reached
  // where they advertise. Waits for the shards to start.
  static absl::StatusOr<Client> Connect(const std::string& addresses, ClientOptions options = {});

  // Creates or joins a job.
  absl::StatusOr<Job> OpenJob(const std::string& name, const JobOptions& options = {}) const;
  absl::Status DeleteJob(const std::string& name) const;
  absl::StatusOr<std::vector<std::string>> ListJobs() const;
  absl::StatusOr<JobStatus> DescribeJob(const std::string& name) const;
  absl::StatusOr<std::vector<ShardStatus>> DescribeShards() const;
  absl::StatusOr<PreviewedRates> PreviewSchedule(const SchedulePreview& preview) const;

 private:
  explicit Client(std::shared_ptr<const client::Cluster> cluster) : cluster_(std::move(cluster)) {}

  std::shared_ptr<const client::Cluster> cluster_;
};

// Turns a configuration file's bytes (UTF-8 or UTF-16, with comments) into plain JSON.
absl::StatusOr<std::string> NormalizeJson(std::string_view text);

}  // namespace paramd
