#include "server/order/record_feed.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// Bounds the memory that a frozen follower can tie up.
constexpr int64_t kMaxUnacknowledged = 100'000;

}  // namespace

RecordFeed::RecordFeed(peer::Hello self) : self_(std::move(self)) {
  for (const std::string& address : self_.peers()) followers_.push_back({address});
  followers_[0].address = self_.advertised_address();
}

absl::Status RecordFeed::CheckBelongs(const peer::Hello& hello) const {
  if (hello.version() != self_.version()) {
    return Forbidden("shard 0 runs paramd %s, but this shard runs %s", self_.version(),
                     Quote(hello.version()));
  }
  if (!std::equal(hello.peers().begin(), hello.peers().end(), self_.peers().begin(),
                  self_.peers().end())) {
    return Forbidden("shard 0 has the peers %s, but this shard has %s",
                     Quote(absl::StrJoin(self_.peers(), ",")),
                     Quote(absl::StrJoin(hello.peers(), ",")));
  }
  if (hello.shard() < 1 || hello.shard() >= self_.peers_size() || hello.incarnation() == 0) {
    return Forbidden("a cluster of %s has no place for shard %d",
                     Count(self_.peers_size(), "shard"), hello.shard());
  }
  return absl::OkStatus();
}

absl::StatusOr<RecordFeed::Admission> RecordFeed::Connect(const peer::Hello& hello) {
  const absl::MutexLock lock(&mu_);
  Follower& follower = followers_[hello.shard()];
  const bool same_process = follower.incarnation == hello.incarnation();
  // It tries again, and gets in if the other connection turns out to be dead.
  if (!same_process && follower.connection != 0) {
    return absl::AlreadyExistsError(
        absl::StrCat("another process is connected as ", DescribeLocked(hello.shard())));
  }
  Admission admission{.is_new = !same_process};
  if (!same_process) {
    follower.received = end();
    stopping_.erase(hello.shard());
  } else if (hello.leader_incarnation() == self_.incarnation()) {
    follower.received = std::clamp(hello.received(), follower.received, end());
  }
  follower.incarnation = hello.incarnation();
  follower.address = hello.advertised_address();
  follower.connection = ++last_connection_;
  Trim();

  admission.connection = {hello.shard(), follower.connection, follower.received};
  admission.welcome.set_leader_incarnation(self_.incarnation());
  admission.welcome.set_received(follower.received);
  for (const Follower& other : followers_) admission.welcome.add_addresses(other.address);
  spdlog::info("{} has {}", DescribeLocked(hello.shard()), same_process ? "reconnected" : "joined");
  if (hello.instruction_set() != self_.instruction_set()) {
    spdlog::warn(
        "shard {} computes with {} and shard 0 with {}, so the last bits of results may depend on "
        "the shard count; give all the same --device and --instruction-set",
        hello.shard(), Quote(hello.instruction_set()), self_.instruction_set());
  }
  return admission;
}

void RecordFeed::Disconnect(const Connection& connection) {
  const absl::MutexLock lock(&mu_);
  Follower& follower = followers_[connection.shard];
  if (follower.connection != connection.number) return;
  follower.connection = 0;
  spdlog::info("{} has disconnected; jobs cannot change until it is back",
               DescribeLocked(connection.shard));
}

absl::Status RecordFeed::Next(Connection& connection, const Call& call,
                              peer::FollowResponse& batch) {
  batch.Clear();
  const absl::MutexLock lock(&mu_);
  const auto is_over = [&] { return followers_[connection.shard].connection != connection.number; };
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return connection.sent < end() || is_over(); }, [] { return "records"; }));
  if (is_over() || connection.sent < first_) return absl::AbortedError("the connection is over");
  for (size_t bytes = 0; connection.sent < end() && bytes < kChunkBytes; ++connection.sent) {
    bytes += (*batch.add_records() = log_[connection.sent - first_]).ByteSizeLong();
  }
  return absl::OkStatus();
}

void RecordFeed::Acknowledge(const Connection& connection, int64_t received) {
  const absl::MutexLock lock(&mu_);
  Follower& follower = followers_[connection.shard];
  if (follower.connection != connection.number) return;
  follower.received = std::clamp(received, follower.received, end());
  Trim();
}

int64_t RecordFeed::Append(const peer::Record& record) {
  if (self_.peers_size() == 1) return 0;
  const absl::MutexLock lock(&mu_);
  log_.push_back(record);
  return end();
}

void RecordFeed::Trim() {
  int64_t everywhere = end();
  for (const Follower& follower : followers_) {
    if (follower.incarnation != 0) everywhere = std::min(everywhere, follower.received);
  }
  for (; first_ < everywhere; ++first_) log_.pop_front();
}

template <class Test>
int RecordFeed::FirstFailing(const Test& test) const {
  const auto found = std::find_if_not(followers_.begin() + 1, followers_.end(), test);
  return found == followers_.end() ? 0 : static_cast<int>(found - followers_.begin());
}

template <class Test>
absl::Status RecordFeed::AwaitAll(const Test& test, const char* to_do, const Call& call) const {
  const absl::MutexLock lock(&mu_);
  return call.Await(
      mu_, [&] { return FirstFailing(test) == 0; },
      [&] { return absl::StrCat(DescribeLocked(FirstFailing(test)), " to ", to_do); });
}

void RecordFeed::NoteStopping(int shard) {
  const absl::MutexLock lock(&mu_);
  stopping_.insert(shard);
}

bool RecordFeed::AnyIsStopping() const {
  const absl::MutexLock lock(&mu_);
  return !stopping_.empty();
}

absl::Status RecordFeed::CheckWhole() const {
  PARAMD_RETURN_IF_ERROR(CheckConnected());
  const absl::MutexLock lock(&mu_);
  if (stopping_.empty()) return absl::OkStatus();
  return absl::UnavailableError(DescribeLocked(*stopping_.begin()) + " is stopping");
}

absl::Status RecordFeed::CheckConnected() const {
  const absl::MutexLock lock(&mu_);
  const int shard = FirstFailing([&](const Follower& follower) {
    return follower.connection != 0 && end() - follower.received < kMaxUnacknowledged;
  });
  if (shard == 0) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      DescribeLocked(shard),
      followers_[shard].connection == 0 ? " is not connected" : " has fallen too far behind"));
}

Call RecordFeed::UnlessAway(const Call& call) const {
  // A broken connection is back within this.
  constexpr absl::Duration kGrace = absl::Seconds(2);
  return call.Unless([this, from = absl::Now() + kGrace] {
    return absl::Now() < from ? absl::OkStatus() : CheckConnected();
  });
}

std::vector<int> RecordFeed::AbsentShards() const {
  const absl::MutexLock lock(&mu_);
  std::vector<int> absent;
  for (int shard = 1; shard < std::ssize(followers_); ++shard) {
    if (followers_[shard].connection == 0) absent.push_back(shard);
  }
  return absent;
}

absl::Status RecordFeed::AwaitWhole(const Call& call) const {
  const auto is_there = [this](const Follower& follower) {
    return follower.connection != 0 &&
           !stopping_.contains(static_cast<int>(&follower - followers_.data()));
  };
  return AwaitAll(is_there, "connect", call);
}

absl::Status RecordFeed::AwaitFormed(const Call& call) const {
  return AwaitAll([](const Follower& follower) { return follower.incarnation != 0; },
                  "join the cluster", call);
}

absl::Status RecordFeed::AwaitReceived(int64_t count, bool only_connected, const Call& call) const {
  return AwaitAll(
      [=](const Follower& follower) {
        return follower.received >= count || (only_connected && follower.connection == 0);
      },
      "confirm the change, which has been made", call);
}

std::vector<std::string> RecordFeed::addresses() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::string> addresses;
  for (const Follower& follower : followers_) addresses.push_back(follower.address);
  return addresses;
}

std::string RecordFeed::Describe(int shard) const {
  const absl::MutexLock lock(&mu_);
  return DescribeLocked(shard);
}

std::string RecordFeed::DescribeLocked(int shard) const {
  return absl::StrCat("shard ", shard, " (", followers_[shard].address, ")");
}

}  // namespace paramd::server
