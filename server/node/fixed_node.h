#pragma once

#include "server/node/node.h"

namespace paramd::server {

// A node among a fixed list of peers, or of a read-only follower. It is one replica throughout.
class FixedNode final : public Node {
 public:
  struct Options {
    int shard = 0;
    // The addresses at which nodes reach each other, this one included.
    std::vector<std::string> peers;
    // As in Replica::Options.
    std::string follows = {};
    ChangeSource* changes = nullptr;
  };

  FixedNode(NodeOptions node, const Options& options);

  absl::Status Start() override { return replica_->Start(); }
  Task<absl::Status> PrepareForStop(const Call& call) override {
    return replica_->PrepareForStop(call);
  }
  Task<> Stop() override;

  absl::StatusOr<std::shared_ptr<Replica>> Route(std::optional<int> partition) override;
  std::vector<std::shared_ptr<Replica>> replicas() override { return {replica_}; }
  int shard() const override { return replica_->partition(); }

  absl::Status CheckReady() override { return replica_->CheckReady(); }
  bool has_queue() override { return copy_.shard().resources().staging.has_queue(); }
  v1::GetClusterResponse DescribeCluster() override { return replica_->DescribeCluster(); }
  Task<absl::StatusOr<v1::GetClusterResponse>> GetCluster(const v1::GetClusterRequest& request,
                                                          const Call& call) override;
  Task<absl::StatusOr<v1::PartitionMap>> Resize(int nodes) override;
  Task<absl::StatusOr<v1::PartitionMap>> Drain(const std::string& address) override;

 private:
  Copy copy_;
  const std::shared_ptr<Replica> replica_;
};

}  // namespace paramd::server
