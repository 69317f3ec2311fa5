#include "client/cpp/session/lease.h"

#include <algorithm>
#include <utility>

namespace paramd::client {
namespace {

// Shard 0 counts on this when it holds seats for the workers that outlive a recovery.
constexpr absl::Duration kLongestInterval = absl::Seconds(1);
constexpr int kRenewalsPerLease = 4;
// A leader that is silent for longer may have been replaced.
constexpr absl::Duration kLongestCallWithMap = absl::Seconds(2);

}  // namespace

Lease::Lease(std::shared_ptr<const Cluster> cluster, v1::RenewLeaseRequest request)
    : cluster_(std::move(cluster)),
      request_(std::move(request)),
      renewals_(RenewalOptions(), request_) {}

PeriodicCall::Options Lease::RenewalOptions() {
  const absl::Duration lease = absl::Seconds(request_.membership().lease_seconds());
  return {.link = [this]() -> const Link& { return cluster_->link(0); },
          .method = "RenewLease",
          .interval = std::min(lease / kRenewalsPerLease, kLongestInterval),
          .timeout = cluster_->is_mapped() ? std::min(lease, kLongestCallWithMap) : lease,
          .on_outcome = [this](const absl::Status& outcome) { return NoteOutcome(outcome); }};
}

bool Lease::NoteOutcome(const absl::Status& outcome) {
  if (!absl::IsFailedPrecondition(outcome)) return !absl::IsNotFound(outcome);
  const absl::MutexLock lock(&mu_);
  status_ = outcome;
  return false;
}

absl::Status Lease::Renew(absl::Time deadline) const {
  v1::RenewLeaseResponse response;
  return cluster_->AskOnce("RenewLease", {{0, &request_, &response}}, {deadline});
}

absl::Status Lease::status() const {
  const absl::MutexLock lock(&mu_);
  return status_;
}

}  // namespace paramd::client
