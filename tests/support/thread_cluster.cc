#include "tests/support/thread_cluster.h"

#include <cstdlib>
#include <deque>
#include <stdexcept>
#include <thread>
#include <utility>

#include "server/checkpoint/data_folder.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(60);
constexpr absl::Duration kPause = absl::Milliseconds(5);

// What a shard has sent on its stream, and shard 0 has not read yet.
class Outbox {
 public:
  void SetOpen(bool open) {
    const absl::MutexLock lock(&mu_);
    open_ = open;
    queue_.clear();
  }

  void Send(const peer::Notice& notice) {
    const absl::MutexLock lock(&mu_);
    if (open_) queue_.push_back(notice);
  }

  // False once it is closed.
  bool Take(peer::Notice& notice) {
    const auto ready = [this] { return !open_ || !queue_.empty(); };
    const absl::MutexLock lock(&mu_, absl::Condition(&ready));
    if (!open_) return false;
    notice = std::move(queue_.front());
    queue_.pop_front();
    return true;
  }

 private:
  absl::Mutex mu_;
  bool open_ = false;
  std::deque<peer::Notice> queue_;
};

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "paramd-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  path_ = name;
}

class ThreadCluster::Process {
 public:
  Process(ThreadCluster& cluster, int shard)
      : cluster_(cluster),
        folder_(DataFolder::Open(cluster.folder_, shard).value()),
        node_({.shard = shard,
               .peers = std::vector<std::string>(cluster.processes_.size(), "thread"),
               .advertised_address = "thread",
               .backend = kernels::CpuBackends().front(),
               .threads = 2,
               .memory_limit_bytes = int64_t{256} << 20,
               .folder = folder_.get()},
              [this](const peer::Notice& notice) { outbox_.Send(notice); }) {
    if (const absl::Status status = node_.Start(); !status.ok()) {
      throw std::runtime_error(status.ToString());
    }
    if (shard != 0) link_ = std::jthread([this] { KeepFollowing(); });
  }

  Node& node() { return node_; }

  // These order no other memory, so that they hide no race from ThreadSanitizer.
  void Doom() { doomed_.store(true, std::memory_order_relaxed); }
  absl::Status health() const {
    return doomed_.load(std::memory_order_relaxed) ? absl::UnavailableError("the shard is gone")
                                                   : absl::OkStatus();
  }

  std::atomic<bool> is_borrowed = true;

 private:
  void KeepFollowing() {
    for (; health().ok(); absl::SleepFor(kPause)) {
      if (const auto leader = cluster_.Reach(0)) Follow(*leader).IgnoreError();
    }
  }

  absl::Status Follow(Process& leader) {
    Coordinator& coordinator = *leader.node().coordinator();
    PARAMD_ASSIGN_OR_RETURN(peer::Hello hello, node_.Introduce());
    hello.set_leader_incarnation(leader_incarnation_);
    hello.set_received(received_);
    PARAMD_ASSIGN_OR_RETURN(RecordFeed::Admission admission, coordinator.Connect(hello));
    const peer::Welcome& welcome = admission.welcome;
    absl::Status status = node_.Greet(welcome, leader_incarnation_ != welcome.leader_incarnation());
    if (status.ok()) {
      leader_incarnation_ = welcome.leader_incarnation();
      outbox_.SetOpen(true);
      const std::jthread listener([&] {
        for (peer::Notice notice; outbox_.Take(notice);) coordinator.Receive(hello.shard(), notice);
      });
      for (const peer::Notice& notice : node_.shard().PendingNotices()) outbox_.Send(notice);
      status = TakeRecords(leader, admission.connection);
      outbox_.SetOpen(false);
    }
    coordinator.feed().Disconnect(admission.connection);
    return status;
  }

  absl::Status TakeRecords(Process& leader, RecordFeed::Connection& connection) {
    const auto breaks = [this] { return cluster_.breaks_.load(std::memory_order_relaxed); };
    const Call call(absl::InfiniteFuture(), [&, before = breaks()] {
      PARAMD_RETURN_IF_ERROR(health());
      return breaks() == before ? leader.health() : absl::UnavailableError("the link broke");
    });
    RecordFeed& feed = leader.node().coordinator()->feed();
    received_ = connection.sent;
    for (peer::FollowResponse batch;;) {
      PARAMD_RETURN_IF_ERROR(feed.Next(connection, call, batch));
      PARAMD_RETURN_IF_ERROR(call.interruption());
      for (const peer::Record& record : batch.records()) node_.shard().Receive(record);
      received_ = connection.sent;
      feed.Acknowledge(connection, received_);
    }
  }

  ThreadCluster& cluster_;
  std::atomic<bool> doomed_ = false;
  const std::unique_ptr<DataFolder> folder_;
  Outbox outbox_;
  Node node_;
  uint64_t leader_incarnation_ = 0;
  int64_t received_ = 0;
  std::jthread link_;
};

ThreadCluster::ThreadCluster(int shards, Path folder)
    : folder_(std::move(folder)), processes_(shards), reachable_(shards) {
  for (int shard = 0; shard < shards; ++shard) Start(shard);
}

ThreadCluster::~ThreadCluster() {
  for (int shard = 0; shard < std::ssize(processes_); ++shard) Kill(shard);
}

void ThreadCluster::Start(int shard) {
  processes_[shard] = std::make_unique<Process>(*this, shard);
  const std::lock_guard lock(mu_);
  reachable_[shard].reset(processes_[shard].get(), [](Process* own) { own->is_borrowed = false; });
}

void ThreadCluster::Kill(int shard) {
  processes_[shard]->Doom();
  {
    const std::lock_guard lock(mu_);
    reachable_[shard] = nullptr;
  }
  while (processes_[shard]->is_borrowed) absl::SleepFor(kPause);
  processes_[shard] = nullptr;
}

void ThreadCluster::Restart(int shard) {
  Kill(shard);
  Start(shard);
}

std::shared_ptr<ThreadCluster::Process> ThreadCluster::Reach(int shard) {
  const std::lock_guard lock(mu_);
  return reachable_[shard];
}

absl::Status ThreadCluster::Retry(const Attempt& attempt) {
  const absl::Time deadline = absl::Now() + kPatience;
  const auto try_once = [&] {
    std::vector<std::shared_ptr<Process>> borrowed;
    std::vector<Node*> nodes;
    for (int shard = 0; shard < std::ssize(reachable_); ++shard) {
      if (borrowed.emplace_back(Reach(shard)) == nullptr) return absl::UnavailableError("down");
      nodes.push_back(&borrowed.back()->node());
    }
    return attempt(nodes, Call(deadline, [&] {
                     for (const auto& process : borrowed) PARAMD_RETURN_IF_ERROR(process->health());
                     return absl::OkStatus();
                   }));
  };
  for (;; absl::SleepFor(kPause)) {
    absl::Status status = try_once();
    if (!(absl::IsUnavailable(status) || absl::IsAborted(status)) || absl::Now() > deadline) {
      return status;
    }
  }
}

}  // namespace paramd::server
