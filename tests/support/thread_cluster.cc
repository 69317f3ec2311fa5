#include "tests/support/thread_cluster.h"

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "spdlog/spdlog.h"

namespace paramd::server {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "paramd-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  path_ = name;
}

ThreadCluster::ThreadCluster(int shards, Path folder)
    : folder_(std::move(folder)), shards_(shards) {
  for (int shard = 0; shard < shards; ++shard) Start(shard);
}

ThreadCluster::~ThreadCluster() {
  for (int shard = node_count() - 1; shard >= 0; --shard) Kill(shard);
}

std::shared_ptr<MemoryCall> ThreadCluster::Dial(MemoryCall::Request request) {
  auto wire = std::make_shared<MemoryCall>(std::move(request));
  Host& host = shards_[wire->request().node];
  const absl::MutexLock lock(&host.mu);
  if (host.process == nullptr) {
    wire->Break(MemoryCall::kCaller, absl::UnavailableError("the shard is down"));
    return wire;
  }
  if (wire->request().method->name == "Follow") host.links.push_back(wire);
  host.process->Serve(wire);
  return wire;
}

void ThreadCluster::Start(int shard) {
  Host& host = shards_[shard];
  auto process = std::make_unique<NodeProcess>(
      NodeProcess::Options{.shard = shard,
                           .executor = &host.executor,
                           .dialer = this,
                           .files = &LocalFileSystem(),
                           .folder = folder_,
                           .threads = 2,
                           .memory_limit_bytes = int64_t{256} << 20,
                           .seed = ++starts_,
                           .on_refusal = [](const absl::Status& cause) {
                             spdlog::critical("a shard is refused: {}", cause.ToString());
                             std::abort();
                           }});
  if (const absl::Status status = process->Start(); !status.ok()) {
    Block(process->Stop());
    throw std::runtime_error(status.ToString());
  }
  const absl::MutexLock lock(&host.mu);
  host.process = std::move(process);
}

void ThreadCluster::Kill(int shard) {
  Host& host = shards_[shard];
  std::unique_ptr<NodeProcess> process;
  {
    const absl::MutexLock lock(&host.mu);
    process = std::move(host.process);
  }
  Block(process->Stop());
}

void ThreadCluster::Restart(int shard) {
  Kill(shard);
  Start(shard);
}

void ThreadCluster::BreakLinks() {
  Host& leader = shards_.front();
  const absl::MutexLock lock(&leader.mu);
  for (const std::weak_ptr<MemoryCall>& link : std::exchange(leader.links, {})) {
    const std::shared_ptr<MemoryCall> wire = link.lock();
    if (wire == nullptr) continue;
    wire->Break(MemoryCall::kServer, absl::UnavailableError("the link broke"));
    wire->Break(MemoryCall::kCaller, absl::UnavailableError("the link broke"));
  }
}

}  // namespace paramd::server
