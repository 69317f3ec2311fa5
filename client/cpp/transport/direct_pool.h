#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/calls.h"
#include "client/cpp/transport/owned_connection.h"

namespace paramd::client {

// The direct connections to one shard that no call is using. It dials only the very address at
// which gRPC has been answered, so names, outages and wrong credentials are gRPC's to deal with.
// Thread-safe.
class DirectPool {
 public:
  // Null if the call must go by gRPC. It begins no dial after `latest_dial`. Fails only if it is
  // interrupted.
  absl::StatusOr<OwnedConnection> Take(const Link& link, absl::Time latest_dial,
                                       absl::Time deadline, const Interrupt& interrupt);
  // For one whose call has ended at both ends.
  void GiveBack(OwnedConnection connection);
  // The shard may have gone, and may come back elsewhere.
  void NoteBroken();

  // For a call that the shard answers at once.
  void NoteRoundTrip(absl::Duration time);
  // Whether all of those have taken far longer than they do within a data centre.
  bool is_far() const;

  bool lacks_peer() const { return lacks_peer_.load(std::memory_order_relaxed); }
  // As gRPC names the other end of a call.
  void NotePeer(const std::string& peer);

 private:
  OwnedConnection TakeIdle();

  std::atomic<bool> lacks_peer_ = true;
  mutable absl::Mutex mu_;
  std::optional<absl::Duration> shortest_round_trip_ ABSL_GUARDED_BY(mu_);
  std::string peer_ ABSL_GUARDED_BY(mu_);
  std::vector<OwnedConnection> idle_ ABSL_GUARDED_BY(mu_);
  // A proxy that speaks only gRPC refuses every try.
  absl::Duration backoff_ ABSL_GUARDED_BY(mu_);
  absl::Time next_try_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace paramd::client
