#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/session/cluster.h"
#include "client/cpp/transport/periodic_call.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// Renews a worker's lease in the background, so that a slow step is not taken for a death. That
// also makes the worker known again after a recovery. Thread-safe.
class Lease {
 public:
  Lease(std::shared_ptr<const Cluster> cluster, v1::RenewLeaseRequest request);

  // One try, on the caller's thread.
  absl::Status Renew(absl::Time deadline) const;
  // An error once shard 0 has said that it will never take the worker back.
  absl::Status status() const ABSL_LOCKS_EXCLUDED(mu_);
  // No background renewal is under way when it returns.
  void End() { renewals_.Stop(); }

 private:
  // Returns whether to go on renewing.
  bool NoteOutcome(const absl::Status& outcome) ABSL_LOCKS_EXCLUDED(mu_);
  PeriodicCall::Options RenewalOptions();

  const std::shared_ptr<const Cluster> cluster_;
  const v1::RenewLeaseRequest request_;
  mutable absl::Mutex mu_;
  absl::Status status_ ABSL_GUARDED_BY(mu_);
  // Last, because it calls NoteOutcome until it is destroyed.
  PeriodicCall renewals_;
};

}  // namespace paramd::client
