#pragma once

#include <functional>
#include <string>
#include <vector>

#include "paramd/peer/v1/transfer.pb.h"
#include "server/checkpoint/data_folder.h"
#include "server/node/stream.h"

namespace paramd::server {

// The folder of a copy on another node. Its calls go on in a lane that may wait for a disk. It is a
// value.
class RemoteFolder {
 public:
  // That of a replica.
  RemoteFolder(PeerDialer& dialer, const v1::PartitionMap& map, int partition,
               const v1::PartitionCopy& copy);
  // That which shard `shard` had before the cluster was formed.
  static RemoteFolder Imported(PeerDialer& dialer, const v1::PartitionMap& map, int shard);

  // Fills in the request's `source`, and calls visit(), if there is one, for each answer.
  template <class Request>
  Task<absl::Status> Ask(std::string_view method, Request& request,
                         google::protobuf::Message& response, const Call& call,
                         const std::function<absl::Status()>* visit = nullptr) const {
    *request.mutable_source() = source_;
    return Send(method, request, response, call, visit);
  }
  Task<absl::StatusOr<std::vector<std::string>>> ListJobs(const Call& call) const;

 private:
  RemoteFolder(PeerDialer& dialer, std::string address)
      : dialer_(&dialer), address_(std::move(address)) {}

  Task<absl::Status> Send(std::string_view method, const google::protobuf::Message& request,
                          google::protobuf::Message& response, const Call& call,
                          const std::function<absl::Status()>* visit) const;

  PeerDialer* dialer_;
  std::string address_;
  peer::Source source_;
};

}  // namespace paramd::server
