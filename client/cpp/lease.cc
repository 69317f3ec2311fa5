#include "client/cpp/lease.h"

#include <algorithm>
#include <utility>

#include "absl/synchronization/mutex.h"

namespace paramd::client {
namespace {

// Shard 0 counts on this when it holds seats for the workers that outlive a recovery.
constexpr absl::Duration kLongestInterval = absl::Seconds(1);
constexpr int kRenewalsPerLease = 4;

}  // namespace

struct Lease::Shared {
  const std::shared_ptr<const Cluster> cluster;
  const v1::RenewLeaseRequest request;
  absl::Mutex mu{};
  bool ended = false;
  absl::Status standing{};
};

Lease::Lease(std::shared_ptr<const Cluster> cluster, v1::RenewLeaseRequest request)
    : shared_(new Shared{std::move(cluster), std::move(request)}),
      thread_(std::make_unique<std::thread>([shared = shared_] { KeepRenewing(*shared); })) {}

void Lease::KeepRenewing(Shared& shared) {
  const absl::Duration lease = absl::Seconds(shared.request.membership().lease_seconds());
  const absl::Duration interval = std::min(lease / kRenewalsPerLease, kLongestInterval);
  // Not the cluster's, which is for the user's threads.
  const Interrupt unless_ended = [&shared] {
    const absl::MutexLock lock(&shared.mu);
    return shared.ended ? absl::CancelledError() : absl::OkStatus();
  };
  absl::MutexLock lock(&shared.mu);
  while (!shared.mu.AwaitWithTimeout(absl::Condition(&shared.ended), interval)) {
    shared.mu.Unlock();
    v1::RenewLeaseResponse response;
    // Only the user's threads log.
    const absl::Status status = shared.cluster->AskOnce(
        "RenewLease", {{0, &shared.request, &response}},
        {.deadline = absl::Now() + lease, .interrupt = &unless_ended, .is_slow = true});
    // gRPC reconnects only while some thread polls it.
    if (absl::IsUnavailable(status))
      CallSet(unless_ended).Next(absl::Now() + interval).IgnoreError();
    shared.mu.Lock();
    if (absl::IsFailedPrecondition(status)) shared.standing = status;
    if (absl::IsFailedPrecondition(status) || absl::IsNotFound(status)) return;
  }
}

absl::Status Lease::Renew(absl::Time deadline) const {
  v1::RenewLeaseResponse response;
  return shared_->cluster->AskOnce("RenewLease", {{0, &shared_->request, &response}}, {deadline});
}

absl::Status Lease::standing() const {
  const absl::MutexLock lock(&shared_->mu);
  return shared_->standing;
}

void Lease::End() {
  if (!CheckNotForked().ok()) {
    static_cast<void>(thread_.release());
    return;
  }
  std::unique_ptr<std::thread> thread;
  {
    const absl::MutexLock lock(&shared_->mu);
    shared_->ended = true;
    thread = std::move(thread_);
  }
  if (thread != nullptr) thread->join();
}

}  // namespace paramd::client
