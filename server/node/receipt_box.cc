#include "server/node/receipt_box.h"

#include "common/base/text.h"

namespace paramd::server {

Task<absl::Status> ReceiptBox::Receipts::Await(int count, const Call& call, v1::Commit& commit) {
  const auto missing = [&] {
    const absl::MutexLock lock(&mu_);
    return count - std::ssize(by_shard_);
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await call.Await(
      added_, [&] { return missing() <= 0; },
      [&] { return "the write to be staged on " + Count(missing(), "more shard"); }));
  const absl::MutexLock lock(&mu_);
  for (const auto& [shard, receipt] : by_shard_) *commit.add_receipts() = receipt;
  co_return absl::OkStatus();
}

ReceiptBox::Entry& ReceiptBox::EntryOf(uint64_t attempt) {
  const absl::Time now = clock_.Now();
  for (; !expiries_.empty() && expiries_.front().time < now; expiries_.pop_front()) {
    const uint64_t old = expiries_.front().attempt;
    if (const Entry& entry = entries_[old];
        entry.unclaimed == nullptr && !entry.receipts.expired()) {
      expiries_.push_back({now + kLifetime, old});
    } else {
      entries_.erase(old);
    }
  }
  const auto [found, is_new] = entries_.try_emplace(attempt);
  Entry& entry = found->second;
  if (is_new) {
    entry.receipts = entry.unclaimed = std::make_shared<Receipts>();
    expiries_.push_back({now + kLifetime, attempt});
  }
  return entry;
}

absl::StatusOr<std::shared_ptr<ReceiptBox::Receipts>> ReceiptBox::Claim(uint64_t attempt) {
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<Receipts> receipts = std::move(EntryOf(attempt).unclaimed);
  if (receipts != nullptr) return receipts;
  return absl::AbortedError("a write with this `attempt` has come before; each try needs its own");
}

void ReceiptBox::Add(const peer::Notice::Staged& staged) {
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Receipts> receipts = EntryOf(staged.attempt()).receipts.lock();
  if (receipts == nullptr) return;
  const absl::MutexLock adding(&receipts->mu_);
  receipts->by_shard_[staged.receipt().shard()] = staged.receipt();
  receipts->added_.NotifyAll();
}

}  // namespace paramd::server
