#include "server/leader/log_tracker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kFaultGrace = absl::Seconds(2);
constexpr absl::Duration kStallGrace = absl::Seconds(10);

const peer::Notice::Durable& OrNothing(const std::optional<peer::Notice::Durable>& news) {
  return news ? *news : peer::Notice::Durable::default_instance();
}

}  // namespace

void LogTracker::NoteRecord(LogPoint point) {
  if (!shards_.empty()) pending_.push_back(point);
}

void LogTracker::Receive(int replica, const peer::Notice::Durable& news) {
  if (replica >= std::ssize(shards_)) return;
  const peer::Notice::Durable& before = OrNothing(shards_[replica]);
  if (news.number() <= before.number()) return;
  heard_from_ += shards_[replica] ? 0 : 1;
  faults_ += (news.fault().empty() ? 0 : 1) - (before.fault().empty() ? 0 : 1);
  shards_[replica] = news;
  const int64_t synced = OrNothing(shards_[Laggard()]).position();
  for (; !pending_.empty() && pending_.front().position <= synced; pending_.pop_front()) {
    durable_ = pending_.front();
  }
}

int LogTracker::Laggard() const {
  const auto is_behind = [](const auto& a, const auto& b) {
    return OrNothing(a).position() < OrNothing(b).position();
  };
  return static_cast<int>(std::min_element(shards_.begin(), shards_.end(), is_behind) -
                          shards_.begin());
}

std::optional<std::pair<int, std::string>> LogTracker::Fault() const {
  for (int replica = 0; faults_ > 0 && replica < std::ssize(shards_); ++replica) {
    const std::string& fault = OrNothing(shards_[replica]).fault();
    if (!fault.empty()) return std::pair(replica, fault);
  }
  return std::nullopt;
}

bool LogTracker::AnyIsShortOfRoom() const {
  return std::any_of(shards_.begin(), shards_.end(),
                     [](const auto& news) { return OrNothing(news).is_short_of_room(); });
}

void LogTracker::ListSuspicions(const ClusterMap& map, std::vector<Suspicion>& suspicions) const {
  for (int i = 0; i < std::ssize(shards_); ++i) {
    const peer::Notice::Durable& own = OrNothing(shards_[i]);
    const auto is_sound = [&](ReplicaId other) {
      return shards_[IndexOf(other)] && shards_[IndexOf(other)]->fault().empty();
    };
    const auto is_ahead = [&](ReplicaId other) {
      return is_sound(other) &&
             (!shards_[i] || shards_[IndexOf(other)]->position() > own.position());
    };
    const ReplicaId replica{i};
    if (!own.fault().empty() && map.HasSibling(replica, is_sound)) {
      suspicions.push_back({replica, "its log cannot be written: " + own.fault(), kFaultGrace});
    } else if (map.HasSibling(replica, is_ahead)) {
      // The position makes it another suspicion once the disk gets on.
      suspicions.push_back({replica,
                            absl::StrCat("its disk has stalled after change ", own.position()),
                            kStallGrace});
    }
  }
}

void LogTracker::BeginWait(absl::Time now) {
  if (waiters_++ == 0) wait_began_ = now;
}

void LogTracker::EndWait(absl::Time now) {
  if (--waiters_ == 0) waited_ += now - wait_began_;
}

absl::Duration LogTracker::Waited(absl::Time now) const {
  double before_commit = 0;
  for (const auto& news : shards_) {
    before_commit = std::max(before_commit, OrNothing(news).waited_seconds());
  }
  return absl::Seconds(before_commit) + waited_ +
         (waiters_ > 0 ? now - wait_began_ : absl::ZeroDuration());
}

}  // namespace paramd::server
