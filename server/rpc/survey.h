#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/channel/channel.h"
#include "paramd/v1/service.pb.h"

namespace paramd::server {

// Asks other nodes about themselves, all at once. It connects only when it is first used. Answers
// are in the order of the addresses, and that of an empty one is left for the caller to fill in.
// Thread-safe.
class Survey {
 public:
  using Addresses = std::vector<std::string>;

  explicit Survey(std::shared_ptr<Credentials> credentials)
      : credentials_(std::move(credentials)) {}

  std::vector<absl::StatusOr<v1::GetClusterResponse>> DescribeNodes(const Addresses& addresses,
                                                                    absl::Time deadline);
  // The addresses are by partition.
  std::vector<absl::StatusOr<v1::DescribeJobResponse>> DescribeJob(
      const Addresses& addresses, const v1::DescribeJobRequest& request, absl::Time deadline);

 private:
  std::vector<ShardChannel*> ChannelsTo(const Addresses& addresses);

  const std::shared_ptr<Credentials> credentials_;
  absl::Mutex mu_;
  std::map<std::string, ShardChannel> channels_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
