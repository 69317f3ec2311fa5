#include "server/leader/conflict_resolver.h"

#include <algorithm>

#include "common/base/hash.h"

namespace paramd::server {
namespace {

uint64_t FingerprintOf(ConflictResolver::Subject subject, uint64_t digest, int repeats) {
  const uint64_t kind = Mix(Mix(digest) + static_cast<uint64_t>(subject.first));
  return Mix(kind + subject.second) + repeats;
}

}  // namespace

void ConflictResolver::LastWrites::Note(uint64_t worker, int64_t position) {
  if (std::exchange(worker_, worker) != worker) by_another_ = last_;
  last_ = position;
}

bool ConflictResolver::LastWrites::AnyByOthersSince(const Author& author) const {
  return (worker_ == author.worker.id ? by_another_ : last_) > author.base;
}

void ConflictResolver::NoteStep(uint64_t worker, int64_t position) {
  steps_.Note(worker, position);
  step_began_ = position;
}

void ConflictResolver::NoteWrite(Subject subject, uint64_t worker, int64_t position) {
  histories_[subject].writes.Note(worker, position);
}

void ConflictResolver::NoteAssignment(int tensor, uint64_t worker, int64_t position) {
  History& history = histories_[{Kind::kTensor, tensor}];
  history.writes.Note(worker, position);
  history.latest.reset();
}

bool ConflictResolver::IsStale(Subject subject, const Author& author) const {
  const auto found = histories_.find(subject);
  return steps_.AnyByOthersSince(author) ||
         (found != histories_.end() && found->second.writes.AnyByOthersSince(author));
}

const ConflictResolver::Change* ConflictResolver::LatestOf(Subject subject) const {
  const auto found = histories_.find(subject);
  if (found == histories_.end()) return nullptr;
  const std::optional<Change>& latest = found->second.latest;
  return latest ? &*latest : nullptr;
}

// A rank reads a table from the job, so its second load must not give way to another's first.
ConflictResolver::Priority ConflictResolver::PriorityOf(Subject subject,
                                                        const Author& author) const {
  const History& history = histories_.at(subject);
  const auto loads = history.loads.find(author.worker.id);
  const bool has_loaded = loads != history.loads.end() && history.loads_since == step_began_;
  return {has_loaded ? -loads->second : 0, author.rank.value_or(0)};
}

const Worker* ConflictResolver::FindPresent(uint64_t id) const {
  const Worker* worker = roster_.Lookup(id);
  return worker != nullptr && worker->is_present() ? worker : nullptr;
}

bool ConflictResolver::IsOfSameStep(const Change& change, const Author& author) const {
  return author.rank && change.position > step_began_ &&
         (change.position > author.worker.joined_position || FindPresent(change.owner) != nullptr);
}

bool ConflictResolver::IsBeingSent(const Change& change, const Author& author) const {
  return std::any_of(change.writers.begin(), change.writers.end(), [&](uint64_t id) {
    // One that waits for the step has given up.
    const Worker* writer = FindPresent(id);
    return id != author.worker.id && writer != nullptr && !writer->waits_for_step;
  });
}

int ConflictResolver::CountRepeats(Subject subject, uint64_t digest, uint64_t worker) const {
  for (int repeats = 0;; ++repeats) {
    const auto writers = early_.WritersOf(FingerprintOf(subject, digest, repeats));
    if (std::ranges::count(writers, worker, &EarlyChanges::Writer::id) == 0) return repeats;
  }
}

uint64_t ConflictResolver::NextFingerprint(Subject subject, uint64_t digest,
                                           uint64_t worker) const {
  return FingerprintOf(subject, digest, CountRepeats(subject, digest, worker));
}

std::vector<EarlyChanges::Writer> ConflictResolver::EarlierWriters(Subject subject, uint64_t digest,
                                                                   const Author& author) const {
  const uint64_t id = author.worker.id;
  const Change* latest = LatestOf(subject);
  const int repeats = CountRepeats(subject, digest, id);
  auto writers = early_.WritersOf(FingerprintOf(subject, digest, repeats));
  // Within one step, the ranks decide.
  if (latest != nullptr && IsOfSameStep(*latest, author)) {
    std::erase_if(writers, [&](const auto& one) { return one.position > step_began_; });
  }
  if (latest == nullptr || latest->first_writer == id) return writers;
  // Nor does asking once more than they did undo the steps that they have taken since.
  if (repeats > 0) {
    for (const auto& one : early_.WritersOf(FingerprintOf(subject, digest, 0))) {
      if (one.id != id && one.position < step_began_) writers.push_back(one);
    }
  }
  if (latest->is_complete && latest->digest == digest && !latest->writers.contains(id)) {
    for (const uint64_t writer : latest->writers) writers.push_back({writer, latest->position});
  }
  return writers;
}

// A worker that was killed keeps its lease for a while, and the one that is started in its place
// must not take that one's load for its own.
ConflictResolver::Decision ConflictResolver::DecideByPresence(
    const std::vector<EarlyChanges::Writer>& writers, const Author& author) const {
  const bool may_come_back = context_.now() < began_ + kSurvivorsHeadStart;
  Decision decision = Decision::kApply;
  for (const auto& [id, position] : writers) {
    const Worker* writer = FindPresent(id);
    if (writer == nullptr) {
      // Those who have outlived a recovery may not be back yet.
      if (position <= start_ && may_come_back) decision = Decision::kUndecided;
    } else if (writer->heard_at >= author.worker.joined_at ||
               writer->lease == absl::InfiniteDuration()) {
      return Decision::kDuplicate;
    } else {
      decision = Decision::kUndecided;
    }
  }
  return decision;
}

ConflictResolver::Decision ConflictResolver::Decide(Subject subject, uint64_t digest,
                                                    const Author& author) const {
  const Change* latest = LatestOf(subject);
  const bool is_same_step = latest != nullptr && IsOfSameStep(*latest, author);
  if (latest != nullptr && latest->is_complete && latest->digest == digest &&
      !latest->writers.contains(author.worker.id) &&
      (is_same_step || latest->position > std::max(author.base, author.worker.joined_position))) {
    return Decision::kDuplicate;
  }
  if (!author.has_pushed) {
    const Decision decision = DecideByPresence(EarlierWriters(subject, digest, author), author);
    if (decision != Decision::kApply) return decision;
  }
  if (latest == nullptr) {
    // An earlier epoch may have had this edit of this step, from another rank.
    const uint64_t of_step = NextFingerprint(subject, ~digest, author.worker.id);
    const bool is_repeat = author.rank && !early_.WritersOf(of_step).empty();
    return is_repeat ? Decision::kDuplicate : Decision::kApply;
  }
  if (!latest->is_complete) {
    if (!IsBeingSent(*latest, author)) return Decision::kApply;
    if (latest->digest == digest) return Decision::kJoin;
  }
  if (!is_same_step || latest->owner == author.worker.id) return Decision::kApply;
  if (PriorityOf(subject, author) <= latest->priority) return Decision::kOverride;
  return latest->is_complete ? Decision::kOutranked : Decision::kBlocked;
}

void ConflictResolver::Record(Subject subject, uint64_t digest, const Author& author,
                              Decision decision) {
  History& history = histories_[subject];
  const uint64_t id = author.worker.id;
  const Priority priority = PriorityOf(subject, author);
  const bool is_table = subject.first == Kind::kTable || subject.first == Kind::kTableState;
  if (is_table) {
    if (std::exchange(history.loads_since, step_began_) != step_began_) history.loads.clear();
    ++history.loads[id];
  }
  if (decision == Decision::kApply || decision == Decision::kOverride) {
    history.latest = Change{digest, author.position, !is_table, id, {id}, priority, id};
  }
  if (!history.latest || history.latest->digest != digest) return;
  Change& latest = *history.latest;
  // It will not send any of the load that is under way.
  if (!latest.is_complete && decision == Decision::kDuplicate) return;
  latest.writers.insert(id);
  if (priority < latest.priority) {
    latest.priority = priority;
    latest.owner = id;
  }
}

void ConflictResolver::NoteMerged(int tensor) {
  History& history = histories_[{Kind::kTensor, tensor}];
  if (history.latest) history.latest->merged_into = history.writes;
}

bool ConflictResolver::TakeOverMerged(int tensor, uint64_t digest, const Author& author) {
  std::optional<Change>& latest = histories_[{Kind::kTensor, tensor}].latest;
  if (!author.has_pushed || !latest || latest->digest != digest || !latest->merged_into ||
      latest->position < step_began_ || steps_.AnyByOthersSince(author) ||
      latest->merged_into->AnyByOthersSince(author)) {
    return false;
  }
  latest->merged_into.reset();
  return true;
}

std::optional<ConflictResolver::Decision> ConflictResolver::DecideNextWrite(
    Subject subject, uint64_t digest, const Author& author) const {
  const Change* latest = LatestOf(subject);
  if (latest == nullptr) return std::nullopt;
  if (latest->is_complete) return Decision::kOutranked;
  if (latest->digest == digest && latest->writers.contains(author.worker.id)) {
    return Decision::kApply;
  }
  if (!IsBeingSent(*latest, author)) return std::nullopt;
  return author.rank ? Decision::kBlocked : Decision::kOutranked;
}

void ConflictResolver::CompleteLoad(Subject subject, int64_t position) {
  if (std::optional<Change>& latest = histories_[subject].latest) {
    latest->is_complete = true;
    latest->position = position;
  }
}

}  // namespace paramd::server
