#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/step/call.h"
#include "server/step/records.h"

namespace paramd::server {

// Shard 0's side of its streams to the other shards, the followers. It keeps each record until all
// have acknowledged it, so a broken connection loses nothing. Thread-safe.
class RecordFeed {
 public:
  // One stream to one follower. A newer one supersedes it.
  struct Connection {
    int shard = 0;
    int64_t number = 0;
    // Records sent so far, on this stream or before it.
    int64_t sent = 0;
  };

  struct Admission {
    Connection connection;
    peer::Welcome welcome;
    // The follower is a process that this one has not met before.
    bool is_new = false;
  };

  // `self` is what shard 0 would say of itself.
  explicit RecordFeed(peer::Hello self);

  // Refuses a follower that was started for another cluster, with FAILED_PRECONDITION.
  absl::Status CheckBelongs(const peer::Hello& hello) const;
  // For one that belongs.
  absl::StatusOr<Admission> Connect(const peer::Hello& hello);
  void Disconnect(const Connection& connection);
  // Waits for records that the follower has not been sent. Fails when the connection is over.
  absl::Status Next(Connection& connection, const Call& call, peer::FollowResponse& batch);
  void Acknowledge(const Connection& connection, int64_t received);

  // Returns how many records there have been.
  int64_t Append(const peer::Record& record);

  // Until the shard comes back as a new process, the cluster is not whole.
  void NoteStopping(int shard);
  bool AnyIsStopping() const;

  // Fails with UNAVAILABLE, naming a follower, unless all are connected and keeping up.
  absl::Status CheckConnected() const;
  // The same, and none may be stopping.
  absl::Status CheckWhole() const;
  // The same call, which soon fails as CheckConnected does, so that its caller hears the cause.
  Call UnlessAway(const Call& call) const;
  std::vector<int> AbsentShards() const;
  absl::Status AwaitWhole(const Call& call) const;
  // Waits until every follower has connected at least once.
  absl::Status AwaitFormed(const Call& call) const;
  // Waits until the first `count` records have reached all followers, or all that are connected.
  absl::Status AwaitReceived(int64_t count, bool only_connected, const Call& call) const;

  std::vector<std::string> addresses() const;
  // "shard 2 (host:7070)"
  std::string Describe(int shard) const;

 private:
  struct Follower {
    std::string address;
    // 0 until it has first connected.
    uint64_t incarnation = 0;
    // 0 while it is not connected.
    int64_t connection = 0;
    int64_t received = 0;
  };

  int64_t end() const { return first_ + static_cast<int64_t>(log_.size()); }
  std::string DescribeLocked(int shard) const;
  void Trim();
  // The first follower that fails `test`, or 0.
  template <class Test>
  int FirstFailing(const Test& test) const;
  template <class Test>
  absl::Status AwaitAll(const Test& test, const char* to_do, const Call& call) const;

  const peer::Hello self_;
  // Guards all below.
  mutable absl::Mutex mu_;
  // By shard. Entry 0 holds only an address.
  std::vector<Follower> followers_;
  std::set<int> stopping_;
  int64_t last_connection_ = 0;
  // How many records came before those in `log_`.
  int64_t first_ = 0;
  std::deque<peer::Record> log_;
};

}  // namespace paramd::server
