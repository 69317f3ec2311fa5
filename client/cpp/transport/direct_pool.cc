#include "client/cpp/transport/direct_pool.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "client/cpp/transport/direct_dial.h"
#include "common/base/status.h"

namespace paramd::client {
namespace {

constexpr absl::Duration kDialTimeout = absl::Seconds(3);
constexpr absl::Duration kFarRoundTrip = absl::Milliseconds(2);
constexpr absl::Duration kFirstBackoff = absl::Milliseconds(100);
constexpr absl::Duration kLongestBackoff = absl::Minutes(5);
// Of the time, at most one part in so many goes to tries that fail.
constexpr int kBackoffPerTry = 20;
// More than a worker's calls that overlap. Each may hold shared memory.
constexpr size_t kMaxIdle = 4;

}  // namespace

OwnedConnection DirectPool::TakeIdle() {
  const absl::MutexLock lock(&mu_);
  if (idle_.empty()) return nullptr;
  OwnedConnection connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

absl::StatusOr<OwnedConnection> DirectPool::Take(const Link& link, absl::Time latest_dial,
                                                 absl::Time deadline, const Interrupt& interrupt) {
  if (OwnedConnection idle = TakeIdle()) {
    // Or a write to a shard that has long gone would be in doubt.
    const auto frame = idle->Receive([](size_t /*bytes*/) { return false; });
    if (frame.ok() && !*frame) return idle;
    NoteBroken();
  }
  const absl::Time began = absl::Now();
  std::string peer;
  {
    const absl::MutexLock lock(&mu_);
    if (peer_.empty() || began < next_try_ || began > latest_dial) return nullptr;
    peer = peer_;
  }

  absl::Status interruption;
  const Interrupt noting = [&] {
    if (link.is_retired()) return interruption = RetiredError();
    return interruption = interrupt ? interrupt() : interruption;
  };
  // Half of the call's time stays for gRPC.
  absl::StatusOr<OwnedConnection> dialled =
      DialDirect(link, peer, began + std::min(kDialTimeout, (deadline - began) / 2), noting);
  PARAMD_RETURN_IF_ERROR(interruption);
  if (!dialled.ok()) NoteBroken();
  const absl::MutexLock lock(&mu_);
  if (dialled.ok()) {
    backoff_ = absl::ZeroDuration();
    return dialled;
  }
  backoff_ = std::clamp(std::max(2 * backoff_, kBackoffPerTry * (absl::Now() - began)),
                        kFirstBackoff, kLongestBackoff);
  next_try_ = absl::Now() + backoff_;
  return nullptr;
}

void DirectPool::GiveBack(OwnedConnection connection) {
  const absl::MutexLock lock(&mu_);
  if (idle_.size() < kMaxIdle) idle_.push_back(std::move(connection));
}

void DirectPool::NoteBroken() {
  const absl::MutexLock lock(&mu_);
  idle_.clear();
  peer_.clear();
  shortest_round_trip_.reset();
  lacks_peer_ = true;
}

void DirectPool::NoteRoundTrip(absl::Duration time) {
  const absl::MutexLock lock(&mu_);
  shortest_round_trip_ = std::min(shortest_round_trip_.value_or(time), time);
}

bool DirectPool::is_far() const {
  const absl::MutexLock lock(&mu_);
  return shortest_round_trip_ >= kFarRoundTrip;
}

void DirectPool::NotePeer(const std::string& peer) {
  const absl::MutexLock lock(&mu_);
  peer_ = peer;
  lacks_peer_ = false;
}

}  // namespace paramd::client
