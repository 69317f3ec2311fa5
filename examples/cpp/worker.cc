// Finds the point nearest to a target, by pushing gradients to a server: worker HOST:PORT

#include <cstdio>
#include <string>
#include <vector>

#include "paramd/client.h"

namespace {

absl::Status Train(const std::string& address) {
  const std::vector<float> target = {1, -2, 3};
  std::vector<float> weights(target.size());
  std::vector<float> gradient(target.size());

  const absl::StatusOr<paramd::Client> client = paramd::Client::Connect(address);
  if (!client.ok()) return client.status();
  const absl::StatusOr<paramd::Job> job = client->OpenJob(
      "nearest", {.config = R"({"optimizer": {"type": "qhm", "lr": 0.5, "momentum": 0.5}})",
                  .dense = {{"w", {3}, weights}},
                  .if_exists = paramd::IfExists::kReplace});
  if (!job.ok()) return job.status();

  for (int step = 0; step < 50; ++step) {
    for (size_t i = 0; i < target.size(); ++i) gradient[i] = weights[i] - target[i];
    const auto result = job->PushPull({.dense = {{"w", gradient}}}, {{"w", weights}});
    if (!result.ok()) return result.status();
  }
  std::printf("%.3f %.3f %.3f\n", weights[0], weights[1], weights[2]);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Train(argc > 1 ? argv[1] : "127.0.0.1:7070");
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
