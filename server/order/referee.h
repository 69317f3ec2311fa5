#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/order/worker_roster.h"
#include "server/step/records.h"

namespace paramd::server {

// Remembers who has changed what in this epoch, and says which edits and loads count.
// Not thread-safe.
class Referee {
 public:
  // What can be edited or loaded on its own. With an index, unless it is the step.
  enum class Kind { kTensor, kTensorState, kTable, kTableState, kStep };
  using Subject = std::pair<Kind, int>;

  struct Moment {
    // On the Timeline.
    int64_t clock = std::numeric_limits<int64_t>::min();
    // Workers with a higher ticket had not joined yet.
    int64_t ticket = 0;
  };

  struct Author {
    const Worker& worker;
    // Only in a sync job.
    std::optional<int> rank;
    // The clock of what it has read.
    int64_t base;
    bool has_pushed;
    Moment now;
  };

  enum class Ruling {
    kApply,
    // The same, in place of what another rank has made before this step.
    kOverrule,
    // Another worker has made the same.
    kCounted,
    kOutranked,
    // Another worker has begun the same load of a table, which either of them may complete.
    kJoin,
    // It depends on whether a worker is still there that has been silent since this one joined.
    kUndecided,
  };

  // `state` is that in which the epoch began.
  Referee(WorkerRoster& roster, const store::JobState& state);

  // As in EarlyChange.
  static uint64_t Fingerprint(Subject subject, uint64_t digest);

  // The worker is 0 if there were several, or it has no id.
  void NoteStep(uint64_t worker, Moment moment) { steps_.Note(worker, moment); }
  void NoteWrite(Subject subject, uint64_t worker, Moment moment);
  // The same, after which no edit of the tensor is still in force.
  void NoteAssignment(int tensor, uint64_t worker, Moment moment);
  // Whether another worker may have changed the weights since the author read them.
  bool IsStale(Subject subject, const Author& author) const;

  Ruling Judge(Subject subject, uint64_t digest, const Author& author) const;
  // Notes that Judge's ruling was carried out. A table's load is then under way.
  void Enter(Subject subject, uint64_t digest, const Author& author, Ruling ruling);
  // The edit that has just been entered was added as a difference. Call it before NoteWrite.
  void NoteMerged(int tensor);
  // For an edit that is counted. If the first to make it was behind, and this author has read all
  // updates, it is set after all, as it would have been had it come first.
  bool TakeOverMerged(int tensor, uint64_t digest, const Author& author);
  // Whether this worker's load of a table is still the one that is under way.
  bool IsLoading(Subject subject, uint64_t digest, uint64_t worker) const;
  void CompleteLoad(Subject subject, Moment moment);

 private:
  using Makers = absl::flat_hash_set<uint64_t>;

  // The last change, and the last by another worker than that one's.
  class Changes {
   public:
    void Note(uint64_t worker, Moment moment);
    bool AnyByOthersSince(const Author& author) const;

   private:
    uint64_t worker_ = 0;
    Moment last_;
    Moment by_another_;
  };

  // An edit or load that took effect.
  struct Claim {
    bool Repeats(uint64_t other_digest, const Author& author) const {
      return is_complete && digest == other_digest && !makers.contains(author.worker.id);
    }

    uint64_t digest = 0;
    Moment moment;
    bool is_complete = false;
    // Its first maker had not pushed yet.
    bool is_early = false;
    Makers makers;
    // The lowest among its makers, in a sync job, and who has that.
    std::pair<int, int> standing;
    uint64_t holder = 0;
    // If it was added as a difference: the tensor's changes before it.
    std::optional<Changes> merged_into = std::nullopt;
  };

  struct History {
    Changes changes;
    std::optional<Claim> latest;
    // Those before it that workers who start late will make too.
    std::vector<Claim> early;
    // Of a table: how many loads each worker has begun before the step at `loads_clock`.
    absl::flat_hash_map<uint64_t, int> loads;
    int64_t loads_clock = 0;
  };

  // The lowest wins.
  static std::pair<int, int> StandingOf(const History& history, const Author& author);
  const Worker* FindPresent(uint64_t id) const;
  bool IsOfSameStep(const Claim& claim, const Author& author) const;
  // kCounted if one of the makers is still there, and otherwise kApply or kUndecided.
  Ruling JudgeLatecomer(const Makers& makers, const Author& author) const;
  // The same for what was made before a recovery.
  Ruling JudgeInherited(uint64_t fingerprint, const Author& author) const;
  void Retire(History& history) const;

  WorkerRoster& roster_;
  const absl::Time began_ = absl::Now();
  // By fingerprint: who made it before a recovery, for each write that had it.
  absl::flat_hash_map<uint64_t, std::vector<std::shared_ptr<const Makers>>> inherited_;
  Changes steps_;
  absl::flat_hash_map<Subject, History> histories_;
};

}  // namespace paramd::server
