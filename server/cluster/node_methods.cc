#include "server/cluster/node_methods.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/shard_file.h"
#include "server/cluster/catalog_mirror.h"
#include "server/cluster/cluster_node.h"
#include "server/config/names.h"
#include "server/node/handlers.h"
#include "server/records/lineage.h"

namespace paramd::server {
namespace {

ClusterNode& Mapped(Node& node) { return static_cast<ClusterNode&>(node); }

// Reads the request, goes on in `lane`, and finds the folder that it names.
template <class Request>
Task<absl::StatusOr<const DataFolder*>> AwaitSource(Node& node, Stream& stream, Request& request,
                                                    Lane lane) {
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, request));
  if constexpr (requires { request.job(); }) PARAMD_CO_RETURN_IF_ERROR(CheckJobName(request.job()));
  co_await node.resources().options.executor->SwitchTo(lane);
  const peer::Source& source = request.source();
  if (source.is_imported()) {
    if (Mapped(node).imported() != nullptr) co_return Mapped(node).imported();
    co_return absl::UnavailableError("the folder that it had as a shard is gone");
  }
  CopyKeeper* keeper = Mapped(node).KeeperOf(source.partition());
  if (keeper != nullptr && keeper->Serves(source.copy_id()))
    co_return keeper->shard().resources().folder;
  co_return absl::UnavailableError("it does not serve that copy");
}

Task<absl::Status> ServeWatchNode(Node& node, ServerStream& stream, const Call& call) {
  peer::WatchNodeRequest request;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, request));
  MapKeeper& maps = Mapped(node).maps();
  for (MapKeeper::Map sent;;) {
    peer::WatchNodeResponse response;
    response.set_node(maps.node_id());
    if (const MapKeeper::Map map = maps.map(); std::exchange(sent, map) != map)
      *response.mutable_map() = *map;
    for (v1::CopyStatus& copy : Mapped(node).DescribeCopies())
      *response.add_copies() = std::move(copy);
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(response));
    const Call brief = call.Unbounded().Until(call.executor().Now() + kHeartbeatInterval);
    (co_await brief.Await(
         maps.changed(), [&] { return maps.map() != sent; }, [] { return ""; }))
        .IgnoreError();
    PARAMD_CO_RETURN_IF_ERROR(call.interruption());
  }
}

Task<absl::Status> ServeListFolders(Node& node, ServerStream& stream, const Call& /*call*/) {
  peer::ListFoldersRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(const DataFolder* folder,
                             co_await AwaitSource(node, stream, request, Lane::kFiles));
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<std::string> names, folder->JobNames());
  peer::ListFoldersResponse response;
  for (const std::string& name : names) {
    if (CheckJobName(name).ok()) response.add_jobs(name);
  }
  co_return co_await stream.Send(response, Stream::Flush::kWithStatus);
}

absl::StatusOr<peer::DescribeFolderResponse> DescribeFolder(
    const DataFolder& folder, const peer::DescribeFolderRequest& request) {
  const Catalog catalog(folder, request.job());
  peer::DescribeFolderResponse response;
  // In this order, so that no checkpoint is of an epoch that the file lacks.
  PARAMD_ASSIGN_OR_RETURN(const std::vector<store::Manifest> manifests, catalog.List());
  for (const store::Manifest& manifest : manifests)
    *response.add_checkpoints() = manifest.checkpoint();
  const absl::StatusOr<store::JobFile> file = catalog.ReadJob();
  if (absl::IsNotFound(file.status())) return response;
  PARAMD_ASSIGN_OR_RETURN(*response.mutable_file(), file);
  if (!request.wants_start()) return response;
  if (const store::Manifest* newest = NewestOfPast(manifests, *file)) {
    *response.mutable_start() = *newest;
  } else if (file->has_origin()) {
    *response.mutable_start()->mutable_state() = file->origin();
    if (file->has_origin_checkpoint())
      *response.mutable_start()->mutable_checkpoint() = file->origin_checkpoint();
  }
  return response;
}

template <class Request, auto kAnswer>
Task<absl::Status> ServeFromFolder(Node& node, ServerStream& stream, const Call& /*call*/) {
  Request request;
  PARAMD_CO_ASSIGN_OR_RETURN(const DataFolder* folder,
                             co_await AwaitSource(node, stream, request, Lane::kFiles));
  PARAMD_CO_ASSIGN_OR_RETURN(const auto response, kAnswer(*folder, request));
  co_return co_await stream.Send(response, Stream::Flush::kWithStatus);
}

Task<absl::Status> ServeReadFile(Node& node, ServerStream& stream, const Call& call) {
  peer::ReadFileRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(const DataFolder* folder,
                             co_await AwaitSource(node, stream, request, Lane::kBulk));
  if (!IsCheckpointId(request.checkpoint()))
    co_return Invalid("%s is no checkpoint", Quote(request.checkpoint()));
  const Path place = folder->CheckpointFolder(request.job(), request.checkpoint());
  const Path path =
      request.has_base()
          ? BaseFilePath(place, request.shard(), request.shard_count(), request.base())
          : ShardFilePath(place, request.shard(), request.shard_count());
  PARAMD_CO_ASSIGN_OR_RETURN(const std::unique_ptr<OpenFile> file, folder->files().Open(path));
  PARAMD_CO_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  peer::ReadFileResponse response;
  std::string& data = *response.mutable_data();
  for (int64_t offset = 0; offset == 0 || offset < size; offset += kChunkBytes) {
    data.resize(std::min<int64_t>(size - offset, kChunkBytes));
    PARAMD_CO_RETURN_IF_ERROR(file->ReadAt(offset, data.data(), data.size()));
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(response));
    co_await call.executor().SwitchTo(Lane::kBulk);
  }
  co_return absl::OkStatus();
}

Task<absl::Status> ServeReadLog(Node& node, ServerStream& stream, const Call& call) {
  peer::ReadLogRequest request;
  PARAMD_CO_ASSIGN_OR_RETURN(const DataFolder* folder,
                             co_await AwaitSource(node, stream, request, Lane::kBulk));
  if (request.source().is_imported() || request.byte() < 0)
    co_return Invalid("there is no such log");
  Shard& shard = Mapped(node).KeeperOf(request.source().partition())->shard();
  PARAMD_CO_ASSIGN_OR_RETURN(const LogPoint progress,
                             shard.ProgressOf(request.job(), request.job_id()));
  shard.learner_needs().KeepLog(request.job_id(), request.segment());
  shard.learner_needs().PauseWrites(request.pause_share());
  if (request.found_damage()) folder->NoteDamagedFiles(request.job());
  if (request.wants_checkpoint()) {
    const auto job = shard.Find(request.job(), v1::Cursor::default_instance());
    if (job.ok() && (*job)->has_log()) (*job)->RequestCheckpoint();
  }
  peer::ReadLogResponse response;
  response.set_position(progress.position);
  response.set_step(progress.step);
  PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(response));
  co_await call.executor().SwitchTo(Lane::kBulk);

  const SendLogBytes send = [&](LogOffset place, std::string bytes) {
    response.set_segment(place.segment);
    response.set_byte(place.byte);
    response.set_data(std::move(bytes));
    return stream.Send(response);
  };
  const LogPlace place =
      folder->LogOf(request.job(), request.job_id(), shard.resources().partition_count);
  const LogOffset from{request.segment(), request.byte()};
  BulkWork work(call.Unbounded());
  co_return co_await ReadLogBytes(place, from, send, work);
}

constexpr Method OfNode(std::string_view name, decltype(Method::node_handler) handler) {
  return {.name = name, .access = Method::Access::kWrite, .node_handler = handler};
}

constexpr Method kNodeMethods[] = {
    OfNode("WatchNode", ServeWatchNode),
    OfNode("ListFolders", ServeListFolders),
    OfNode("DescribeFolder", ServeFromFolder<peer::DescribeFolderRequest, DescribeFolder>),
    OfNode("ReadCatalog", ServeFromFolder<peer::ReadCatalogRequest, ReadCatalog>),
    OfNode("ReadFile", ServeReadFile),
    OfNode("ReadLog", ServeReadLog),
};

}  // namespace

std::span<const Method> NodeMethods() { return kNodeMethods; }

}  // namespace paramd::server
