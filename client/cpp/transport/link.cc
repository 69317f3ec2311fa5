#include "client/cpp/transport/link.h"

#include <unistd.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/transport/direct_pool.h"
#include "common/base/status.h"
#include "common/channel/channel.h"

namespace paramd::client {
namespace {

template <class Connections>
void DeleteUnlessForked(const Connections* unused) {
  if (CheckNotForked().ok()) delete unused;
}

}  // namespace

absl::Status CheckNotForked() {
  static const pid_t first_user = getpid();
  if (getpid() == first_user) return absl::OkStatus();
  return Forbidden(
      "this process was forked from one that had connected to paramd, and gRPC does not survive "
      "that; start workers with 'spawn' or 'forkserver', or fork before connecting");
}

std::string MethodPath(const char* method) {
  return method[0] == '/' ? method : absl::StrCat("/paramd.v1.ParameterService/", method);
}

Link::Link(int shard, std::string address, std::shared_ptr<Credentials> credentials, DataPath path)
    : shard(shard),
      address(std::move(address)),
      // Answers have no size limit, like records: gRPC would refuse a large one with the status
      // that it also gives for full buffers, which is retried.
      channel(new ShardChannel(this->address, std::move(credentials), /*for_records=*/true),
              DeleteUnlessForked<ShardChannel>),
      direct(path == DataPath::kGrpc ? nullptr : new DirectPool, DeleteUnlessForked<DirectPool>),
      wants_shared_memory(path == DataPath::kSharedMemory) {}

Link Link::ToCopy(int partition) const {
  Link link = *this;
  link.shard = partition;
  if (direct != nullptr) link.direct.reset(new DirectPool, DeleteUnlessForked<DirectPool>);
  link.retirement = std::make_shared<std::atomic<bool>>(false);
  return link;
}

void Link::Sign(grpc::ClientContext& context) const {
  channel->Sign(context);
  if (retirement != nullptr) context.AddMetadata(kPartitionKey, absl::StrCat(shard));
}

absl::Status RetiredError() { return absl::UnavailableError("the map no longer has this copy"); }

std::string Link::Describe() const {
  return shard < 0 ? address : absl::StrCat("shard ", shard, " (", address, ")");
}

}  // namespace paramd::client
