#include "server/order/referee.h"

#include <algorithm>

#include "proto/hash.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxEarlyClaims = 16;

bool IsSinceRead(Referee::Moment moment, const Referee::Author& author) {
  return moment.clock >= author.base && moment.ticket >= author.worker.ticket;
}

}  // namespace

Referee::Referee(WorkerRoster& roster, const store::JobState& state) : roster_(roster) {
  for (const store::EarlyChange& change : state.early_changes()) {
    const auto makers =
        std::make_shared<const Makers>(change.worker_ids().begin(), change.worker_ids().end());
    for (const uint64_t fingerprint : change.fingerprints())
      inherited_[fingerprint].push_back(makers);
  }
}

uint64_t Referee::Fingerprint(Subject subject, uint64_t digest) {
  return Mix(Mix(Mix(digest) + static_cast<uint64_t>(subject.first)) + subject.second);
}

void Referee::Changes::Note(uint64_t worker, Moment moment) {
  if (std::exchange(worker_, worker) != worker) by_another_ = last_;
  last_ = moment;
}

bool Referee::Changes::AnyByOthersSince(const Author& author) const {
  return IsSinceRead(worker_ == author.worker.id ? by_another_ : last_, author);
}

void Referee::NoteWrite(Subject subject, uint64_t worker, Moment moment) {
  histories_[subject].changes.Note(worker, moment);
}

void Referee::NoteAssignment(int tensor, uint64_t worker, Moment moment) {
  History& history = histories_[{Kind::kTensor, tensor}];
  history.changes.Note(worker, moment);
  Retire(history);
}

bool Referee::IsStale(Subject subject, const Author& author) const {
  const auto found = histories_.find(subject);
  return steps_.AnyByOthersSince(author) ||
         (found != histories_.end() && found->second.changes.AnyByOthersSince(author));
}

// A rank reads a table from the job, so its second load must not give way to another's first.
std::pair<int, int> Referee::StandingOf(const History& history, const Author& author) {
  const auto loads = history.loads.find(author.worker.id);
  const bool has_loaded = loads != history.loads.end() && history.loads_clock == author.now.clock;
  return {has_loaded ? -loads->second : 0, author.rank.value_or(0)};
}

const Worker* Referee::FindPresent(uint64_t id) const {
  const Worker* worker = roster_.Lookup(id);
  return worker != nullptr && !worker->fenced && !worker->absent ? worker : nullptr;
}

bool Referee::IsOfSameStep(const Claim& claim, const Author& author) const {
  return author.rank && claim.moment.clock == author.now.clock &&
         (claim.moment.ticket >= author.worker.ticket || FindPresent(claim.holder) != nullptr);
}

// A worker that was killed keeps its lease for a while, and the one that is started in its place
// must not take that one's load for its own.
Referee::Ruling Referee::JudgeLatecomer(const Makers& makers, const Author& author) const {
  Ruling ruling = Ruling::kApply;
  for (const uint64_t id : makers) {
    const Worker* maker = FindPresent(id);
    if (maker == nullptr) continue;
    if (maker->heard_at >= author.worker.joined_at || maker->lease == absl::InfiniteDuration()) {
      return Ruling::kCounted;
    }
    ruling = Ruling::kUndecided;
  }
  return ruling;
}

Referee::Ruling Referee::JudgeInherited(uint64_t fingerprint, const Author& author) const {
  const auto found = inherited_.find(fingerprint);
  if (author.has_pushed || found == inherited_.end()) return Ruling::kApply;
  const auto has_author = [&](const auto& makers) { return makers->contains(author.worker.id); };
  if (std::ranges::any_of(found->second, has_author)) return Ruling::kApply;
  // Those who have outlived the recovery may not be back yet.
  Ruling ruling = absl::Now() < began_ + kSurvivorsHeadStart ? Ruling::kUndecided : Ruling::kApply;
  for (const std::shared_ptr<const Makers>& makers : found->second) {
    const Ruling one = JudgeLatecomer(*makers, author);
    if (one == Ruling::kCounted) return one;
    if (one == Ruling::kUndecided) ruling = one;
  }
  return ruling;
}

Referee::Ruling Referee::Judge(Subject subject, uint64_t digest, const Author& author) const {
  if (const Ruling inherited = JudgeInherited(Fingerprint(subject, digest), author);
      inherited != Ruling::kApply) {
    return inherited;
  }
  const auto found = histories_.find(subject);
  if (found == histories_.end()) return Ruling::kApply;
  const History& history = found->second;
  const Claim* latest = history.latest ? &*history.latest : nullptr;
  const bool is_same_step = latest != nullptr && IsOfSameStep(*latest, author);

  Ruling ruling = Ruling::kApply;
  if (latest != nullptr && latest->Repeats(digest, author)) {
    if (is_same_step || IsSinceRead(latest->moment, author)) return Ruling::kCounted;
    if (!author.has_pushed) ruling = JudgeLatecomer(latest->makers, author);
  }
  for (const Claim& claim : history.early) {
    // Within one step, the ranks decide.
    if (is_same_step && claim.moment.clock == author.now.clock) continue;
    if (ruling == Ruling::kApply && !author.has_pushed && claim.Repeats(digest, author)) {
      ruling = JudgeLatecomer(claim.makers, author);
    }
  }
  if (ruling != Ruling::kApply || latest == nullptr) return ruling;
  const auto is_other = [&](uint64_t id) {
    return id != author.worker.id && FindPresent(id) != nullptr;
  };
  if (!latest->is_complete && latest->digest == digest &&
      std::any_of(latest->makers.begin(), latest->makers.end(), is_other)) {
    return Ruling::kJoin;
  }
  if (!is_same_step || latest->holder == author.worker.id) return Ruling::kApply;
  return latest->standing < StandingOf(history, author) ? Ruling::kOutranked : Ruling::kOverrule;
}

void Referee::Retire(History& history) const {
  std::optional<Claim> claim = std::exchange(history.latest, std::nullopt);
  if (!claim || !claim->is_early || !claim->is_complete) return;
  std::erase_if(history.early, [&](const Claim& one) {
    return std::none_of(one.makers.begin(), one.makers.end(),
                        [&](uint64_t id) { return roster_.Lookup(id) != nullptr; });
  });
  if (history.early.size() < kMaxEarlyClaims) history.early.push_back(*std::move(claim));
}

void Referee::Enter(Subject subject, uint64_t digest, const Author& author, Ruling ruling) {
  History& history = histories_[subject];
  const uint64_t id = author.worker.id;
  const std::pair<int, int> standing = StandingOf(history, author);
  const bool is_table = subject.first == Kind::kTable || subject.first == Kind::kTableState;
  if (is_table) {
    if (std::exchange(history.loads_clock, author.now.clock) != author.now.clock) {
      history.loads.clear();
    }
    ++history.loads[id];
  }
  if (ruling == Ruling::kApply || ruling == Ruling::kOverrule) {
    Retire(history);
    history.latest = Claim{digest, author.now, !is_table, !author.has_pushed, {id}, standing, id};
  }
  if (const auto found = inherited_.find(Fingerprint(subject, digest));
      found != inherited_.end() && ruling == Ruling::kCounted) {
    found->second.push_back(std::make_shared<const Makers>(Makers{id}));
  }
  for (Claim& claim : history.early) {
    if (claim.digest == digest) claim.makers.insert(id);
  }
  if (!history.latest || history.latest->digest != digest) return;
  Claim& latest = *history.latest;
  latest.makers.insert(id);
  if (standing < latest.standing) {
    latest.standing = standing;
    latest.holder = id;
  }
}

void Referee::NoteMerged(int tensor) {
  History& history = histories_[{Kind::kTensor, tensor}];
  if (history.latest) history.latest->merged_into = history.changes;
}

bool Referee::TakeOverMerged(int tensor, uint64_t digest, const Author& author) {
  std::optional<Claim>& latest = histories_[{Kind::kTensor, tensor}].latest;
  if (!author.has_pushed || !latest || latest->digest != digest || !latest->merged_into ||
      latest->moment.clock != author.now.clock || steps_.AnyByOthersSince(author) ||
      latest->merged_into->AnyByOthersSince(author)) {
    return false;
  }
  latest->merged_into.reset();
  return true;
}

bool Referee::IsLoading(Subject subject, uint64_t digest, uint64_t worker) const {
  const auto found = histories_.find(subject);
  if (found == histories_.end()) return false;
  const std::optional<Claim>& latest = found->second.latest;
  return latest && !latest->is_complete && latest->digest == digest &&
         latest->makers.contains(worker);
}

void Referee::CompleteLoad(Subject subject, Moment moment) {
  if (std::optional<Claim>& latest = histories_[subject].latest) {
    latest->is_complete = true;
    latest->moment = moment;
  }
}

}  // namespace paramd::server
