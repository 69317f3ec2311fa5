#include "tests/simulation/world.h"

#include <algorithm>
#include <cstdio>

namespace paramd::server::simulation {
namespace {

// They share the one stack.
constexpr int kMostBlockedEvents = 4;

}  // namespace

Executor::Timer World::At(absl::Time time, Executor::Work event) {
  const Executor::Timer timer(std::max(time, now_), ++events_added_);
  events_.emplace(timer, std::move(event));
  return timer;
}

bool World::RunNext() {
  if (events_.empty()) return false;
  auto event = events_.extract(events_.begin());
  now_ = event.key().first;
  AddToHash(absl::ToUnixNanos(now_) + event.key().second);
  ++events_run_;
  const std::string_view blocked = SetActor("");
  event.mapped()();
  if (after_event_) after_event_();
  SetActor(blocked);
  return true;
}

void World::RunOthersFor(absl::Duration duration) {
  if (blocked_events_ == kMostBlockedEvents) return;
  const absl::Time until = now_ + duration;
  ++blocked_events_;
  while (verdict_.ok() && !events_.empty() && events_.begin()->first.first <= until) RunNext();
  --blocked_events_;
  if (verdict_.ok()) now_ = std::max(now_, until);
}

void World::Count(std::string_view what) {
  ++counts_[what];
  AddToHash(MixText(0, what));
  Trace("* %s", std::string(what));
}

void World::Require(const absl::Status& kept) {
  if (kept.ok() || !verdict_.ok()) return;
  verdict_ = kept;
  Trace("BROKEN: %s", kept.message());
}

void World::Print(const std::string& line) const {
  absl::PrintF("%11.6f %-10s %s\n", absl::ToDoubleSeconds(now_ - kBeginning), std::string(actor_),
               line);
  std::fflush(stdout);
}

}  // namespace paramd::server::simulation
