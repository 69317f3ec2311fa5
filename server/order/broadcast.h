#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/order/record_feed.h"
#include "server/step/shard.h"

namespace paramd::server {

// Sends records to all shards, shard 0 too, and gathers their verdicts. Thread-safe.
class Broadcast {
 public:
  struct Tally {
    // By shard.
    std::map<int, peer::Verdict> verdicts;
    // A shard has restarted, and knows nothing of the question.
    bool is_void = false;
  };
  // Verdicts are gathered while it lives.
  using Poll = std::shared_ptr<Tally>;

  Broadcast(peer::Hello self, Shard& shard) : shard_(shard), feed_(std::move(self)) {}

  RecordFeed& feed() { return feed_; }
  Shard& shard() { return shard_; }
  // Held while a shard is admitted and while a job is adopted or ended, so that no job escapes a
  // restart. Taken after the lock on a job's name, and before all others.
  absl::Mutex& membership() { return membership_mu_; }

  // Returns how many records the feed has had.
  int64_t Publish(const peer::Record& record);
  Poll Ask(peer::Record record);
  // Waits for every shard `to_do` it. Fails if one could not.
  absl::StatusOr<std::vector<peer::Verdict>> Await(const Poll& poll, const char* to_do,
                                                   const Call& call);
  // Asks all shards about a Propose record, then calls adopt() with `membership` held. Withdraws
  // the proposal if either fails.
  absl::Status Propose(peer::Record record, const Call& call,
                       const std::function<absl::Status()>& adopt);

  void Receive(int shard, const peer::Verdict& verdict);
  // For when a shard has restarted. Needs `membership`.
  void VoidPolls();

 private:
  Shard& shard_;
  RecordFeed feed_;
  absl::Mutex membership_mu_;
  // Guards the tallies too. Only the feed's lock is taken under it.
  absl::Mutex mu_;
  std::map<uint64_t, Tally> polls_;
};

// A record about a job, without a kind yet.
peer::Record RecordFor(const std::string& job, uint64_t job_id);

}  // namespace paramd::server
