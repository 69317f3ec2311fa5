#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "proto/file.h"
#include "server/order/node.h"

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

// Shards in one process, joined by threads in place of gRPC. They share a data folder. Thread-safe,
// but only one thread may restart them.
class ThreadCluster {
 public:
  using Attempt = std::function<absl::Status(const std::vector<Node*>&, const Call&)>;

  ThreadCluster(int shards, Path folder);
  ~ThreadCluster();

  // Makes attempts while all shards are up, until one gives an answer that is not worth retrying.
  absl::Status Retry(const Attempt& attempt);
  // Ends a shard without a last checkpoint, and starts a new one in its place.
  void Restart(int shard);
  // Breaks the streams to shard 0, which drops the notices that are on their way.
  void BreakLinks() { ++breaks_; }

 private:
  class Process;

  void Start(int shard);
  void Kill(int shard);
  // Null while the shard is down.
  std::shared_ptr<Process> Reach(int shard);

  const Path folder_;
  std::atomic<int> breaks_ = 0;
  // Only the thread that restarts shards touches it. Others borrow from `reachable_`.
  std::vector<std::unique_ptr<Process>> processes_;
  std::mutex mu_;
  std::vector<std::shared_ptr<Process>> reachable_;
};

}  // namespace paramd::server
