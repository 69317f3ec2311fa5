#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/leader/worker_roster.h"
#include "server/records/early_changes.h"

namespace paramd::server {

// Remembers who has changed what in this epoch, and decides which edits and loads take effect.
// Not thread-safe.
class ConflictResolver {
 public:
  // What can be edited or loaded on its own. With an index, unless it is the step.
  enum class Kind { kTensor, kTensorState, kTable, kTableState, kStep };
  using Subject = std::pair<Kind, int>;

  struct Author {
    const Worker& worker;
    // Only in a sync job.
    std::optional<int> rank;
    // The position of what it builds on.
    int64_t base;
    bool has_pushed;
    // Of the record that its change will be.
    int64_t position;
  };

  enum class Decision {
    kApply,
    // The same, in place of what another rank has made before this step.
    kOverride,
    // Another worker has made the same.
    kDuplicate,
    kOutranked,
    // Another worker has begun the same load of a table, which either of them may complete.
    kJoin,
    // It is outranked by a load of a table that is not complete yet.
    kBlocked,
    // It depends on whether a worker is still there that has been silent since this one joined.
    kUndecided,
  };

  // `start` is the position at which the epoch began.
  ConflictResolver(const Context& context, WorkerRoster& roster, const EarlyChanges& early,
                   int64_t start)
      : context_(context), roster_(roster), early_(early), start_(start), step_began_(start) {}

  // The worker is 0 if there were several, or it has no id.
  void NoteStep(uint64_t worker, int64_t position);
  void NoteWrite(Subject subject, uint64_t worker, int64_t position);
  // The same, after which no edit of the tensor is still in force.
  void NoteAssignment(int tensor, uint64_t worker, int64_t position);
  // Whether another worker may have changed the weights since the author read them.
  bool IsStale(Subject subject, const Author& author) const;

  // For EarlyChange. It differs each time that the worker makes the same change.
  uint64_t NextFingerprint(Subject subject, uint64_t digest, uint64_t worker) const;

  Decision Decide(Subject subject, uint64_t digest, const Author& author) const;
  // Notes that the decision was carried out. A table's load is then under way.
  void Record(Subject subject, uint64_t digest, const Author& author, Decision decision);
  // The edit that has just been recorded was added as a difference. Call it before NoteWrite.
  void NoteMerged(int tensor);
  // For a duplicate edit. If the first to make it was behind, and this author has read all
  // updates, it is set after all, as it would have been had it come first.
  bool TakeOverMerged(int tensor, uint64_t digest, const Author& author);

  // For a further write of a table's load that has begun. Empty if it must begin again.
  std::optional<Decision> DecideNextWrite(Subject subject, uint64_t digest,
                                          const Author& author) const;
  void CompleteLoad(Subject subject, int64_t position);

 private:
  // The lowest wins.
  using Priority = std::pair<int, int>;

  // The positions of the last write, and of the last by another worker than that one's.
  class LastWrites {
   public:
    void Note(uint64_t worker, int64_t position);
    bool AnyByOthersSince(const Author& author) const;

   private:
    uint64_t worker_ = 0;
    int64_t last_ = 0;
    int64_t by_another_ = 0;
  };

  // An edit or load that took effect.
  struct Change {
    uint64_t digest = 0;
    int64_t position = 0;
    bool is_complete = false;
    uint64_t first_writer = 0;
    // With those whose duplicates were skipped.
    absl::flat_hash_set<uint64_t> writers;
    // The best among its writers, in a sync job, and who has that.
    Priority priority;
    uint64_t owner = 0;
    // If it was added as a difference: the tensor's writes before it.
    std::optional<LastWrites> merged_into = std::nullopt;
  };

  struct History {
    LastWrites writes;
    std::optional<Change> latest;
    // Of a table: how many loads each worker has begun in the step that began at `loads_since`.
    absl::flat_hash_map<uint64_t, int> loads;
    int64_t loads_since = 0;
  };

  // Null if there is none.
  const Change* LatestOf(Subject subject) const;
  Priority PriorityOf(Subject subject, const Author& author) const;
  const Worker* FindPresent(uint64_t id) const;
  bool IsOfSameStep(const Change& change, const Author& author) const;
  // Whether another worker is still sending this incomplete load.
  bool IsBeingSent(const Change& change, const Author& author) const;
  // How often the worker has made the change before its first push.
  int CountRepeats(Subject subject, uint64_t digest, uint64_t worker) const;
  // For an author that has not pushed: kDuplicate if one of these is still there, and otherwise
  // kApply or kUndecided.
  Decision DecideByPresence(const std::vector<EarlyChanges::Writer>& writers,
                            const Author& author) const;
  // The others who have made the change, which an author that has not pushed must not undo.
  std::vector<EarlyChanges::Writer> EarlierWriters(Subject subject, uint64_t digest,
                                                   const Author& author) const;

  const Context& context_;
  WorkerRoster& roster_;
  const EarlyChanges& early_;
  const int64_t start_;
  const absl::Time began_ = context_.now();
  // The position of the last step.
  int64_t step_began_;
  LastWrites steps_;
  absl::flat_hash_map<Subject, History> histories_;
};

}  // namespace paramd::server
