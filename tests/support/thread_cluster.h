#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "common/base/file.h"
#include "server/base/thread_executor.h"
#include "tests/support/node_process.h"

namespace paramd::server {

// A new folder that goes with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder() { RemoveAll(path_).IgnoreError(); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const Path& path() const { return path_; }

 private:
  Path path_;
};

// Shards in one process, each with its own threads, and with calls in memory in place of gRPC. They
// share a data folder. Thread-safe, but only one thread may restart them.
class ThreadCluster final : public Dialer {
 public:
  ThreadCluster(int shards, Path folder);
  ~ThreadCluster() override;

  int node_count() const override { return static_cast<int>(shards_.size()); }
  std::shared_ptr<MemoryCall> Dial(MemoryCall::Request request) override;

  // Ends a shard without a last checkpoint, and starts a new one in its place.
  void Restart(int shard);
  // Breaks the streams to shard 0, which drops the notices that are on their way.
  void BreakLinks();

  // For its clients.
  Executor& executor() { return executor_; }

 private:
  struct Host {
    ThreadExecutor executor{/*cores=*/2};
    absl::Mutex mu;
    // Null while the shard is down.
    std::unique_ptr<NodeProcess> process ABSL_GUARDED_BY(mu);
    std::vector<std::weak_ptr<MemoryCall>> links ABSL_GUARDED_BY(mu);
  };

  void Start(int shard);
  void Kill(int shard);

  const Path folder_;
  uint64_t starts_ = 0;
  ThreadExecutor executor_{/*cores=*/2};
  std::deque<Host> shards_;
};

}  // namespace paramd::server
