#include "server/cluster/remote_folder.h"

#include <memory>

#include "common/form/partition_map.h"
#include "server/cluster/peer_call.h"
#include "server/config/names.h"

namespace paramd::server {
namespace {

// The other node's disk may be busy. If it is dead, the map interrupts the call sooner.
constexpr absl::Duration kTransferSilence = absl::Seconds(30);

}  // namespace

RemoteFolder::RemoteFolder(PeerDialer& dialer, const v1::PartitionMap& map, int partition,
                           const v1::PartitionCopy& copy)
    : RemoteFolder(dialer, FindNode(map, copy.node())->address()) {
  source_.set_partition(partition);
  source_.set_copy_id(copy.id());
}

RemoteFolder RemoteFolder::Imported(PeerDialer& dialer, const v1::PartitionMap& map, int shard) {
  const v1::ClusterNode* node = FindNode(map, map.imports(shard % map.imports_size()));
  RemoteFolder folder(dialer, node != nullptr ? node->address() : "");
  folder.source_.set_is_imported(true);
  return folder;
}

Task<absl::Status> RemoteFolder::Send(std::string_view method,
                                      const google::protobuf::Message& request,
                                      google::protobuf::Message& response, const Call& call,
                                      const std::function<absl::Status()>* visit) const {
  if (address_.empty()) co_return absl::UnavailableError("a node with an imported folder is gone");
  const PeerDialer::Target target{address_, method, std::nullopt, /*is_bulky=*/visit != nullptr};
  Executor& executor = call.executor();
  const std::unique_ptr<google::protobuf::Message> answer(response.New());
  int64_t answers = 0;
  const auto take = [&]() -> Task<absl::Status> {
    ++answers;
    response.GetReflection()->Swap(&response, answer.get());
    if (visit == nullptr) co_return absl::OkStatus();
    co_await executor.SwitchTo(Lane::kBulk);
    co_return (*visit)();
  };
  absl::Status status =
      co_await CallPeer(*dialer_, target, request, *answer, take, kTransferSilence, call);
  const Lane lane = visit != nullptr ? Lane::kBulk : Lane::kFiles;
  co_await executor.SwitchTo(lane);
  if (status.ok() && answers == 0) status = absl::UnavailableError("it has not answered");
  co_return Within(address_, status);
}

Task<absl::StatusOr<std::vector<std::string>>> RemoteFolder::ListJobs(const Call& call) const {
  peer::ListFoldersRequest request;
  peer::ListFoldersResponse response;
  PARAMD_CO_RETURN_IF_ERROR(co_await Ask("ListFolders", request, response, call));
  for (const std::string& name : response.jobs()) PARAMD_CO_RETURN_IF_ERROR(CheckJobName(name));
  co_return std::vector<std::string>(response.jobs().begin(), response.jobs().end());
}

}  // namespace paramd::server
