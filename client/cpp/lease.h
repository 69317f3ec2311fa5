#pragma once

#include <memory>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/cluster.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// Renews a worker's lease on a thread of its own, so that a slow step is not taken for a death.
// That also makes the worker known again after a recovery. Thread-safe.
class Lease {
 public:
  Lease(std::shared_ptr<const Cluster> cluster, v1::RenewLeaseRequest request);
  ~Lease() { End(); }

  // One try, on the caller's thread.
  absl::Status Renew(absl::Time deadline) const;
  // An error once shard 0 has said that it will never take the worker back.
  absl::Status standing() const;
  // No renewal is under way when it returns.
  void End();

 private:
  struct Shared;
  static void KeepRenewing(Shared& shared);

  // On the heap, so that a forked child, where the thread is gone, can leave them alone.
  std::shared_ptr<Shared> shared_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace paramd::client
