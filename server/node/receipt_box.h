#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/base/call.h"
#include "server/records/records.h"

namespace paramd::server {

// Brings the receipts that other shards send to the leader's node to the write that they are for,
// whichever comes first. It checks nothing, since the leader does. Thread-safe.
class ReceiptBox {
 public:
  // Those of one try at a write. Thread-safe.
  class Receipts {
   public:
    // Waits until so many shards have sent theirs, and adds them to `commit`.
    Task<absl::Status> Await(int count, const Call& call, v1::Commit& commit);

   private:
    friend class ReceiptBox;

    absl::Mutex mu_;
    std::map<int, v1::Receipt> by_shard_ ABSL_GUARDED_BY(mu_);
    Signal added_;
  };

  // A write's header reaches all shards at about the same time, so none that is later will come.
  static constexpr absl::Duration kLifetime = absl::Minutes(2);

  explicit ReceiptBox(const Clock& clock) : clock_(clock) {}

  // They are gathered for as long as the caller holds them. Fails with ABORTED for a second caller,
  // as when a proxy has repeated the call, since the first may have taken them away.
  absl::StatusOr<std::shared_ptr<Receipts>> Claim(uint64_t attempt);
  void Add(const peer::Notice::Staged& staged);

 private:
  struct Entry {
    // Null once they have been claimed.
    std::shared_ptr<Receipts> unclaimed;
    std::weak_ptr<Receipts> receipts;
  };
  struct Expiry {
    absl::Time time;
    uint64_t attempt;
  };

  // Makes it if it is new, and forgets old ones.
  Entry& EntryOf(uint64_t attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Clock& clock_;
  // Taken before that of any Receipts.
  absl::Mutex mu_;
  absl::flat_hash_map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mu_);
  // One for each entry, the earliest first.
  std::deque<Expiry> expiries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
