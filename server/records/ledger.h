#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/records/early_changes.h"
#include "server/records/records.h"

namespace paramd::server {

// What a job must remember of its writers across a recovery. It is a function of the ordered
// records, and counts a push only once its step has closed. Not thread-safe.
class Ledger {
 public:
  struct Writer {
    int64_t sequence = 0;
    // Shared by the pushes of a step. Null if it has only reported metrics.
    std::shared_ptr<const v1::WriteResult> result;
    int64_t metric_sequence = 0;
    int64_t position = 0;
  };

  explicit Ledger(const store::JobState& state);

  void Apply(const peer::Record& record);
  // Goes on with a step that another leader has opened.
  void Reopen(int64_t open_since, const std::vector<peer::Commit>& pushes);
  void ForgetOpenStep();
  // Adds its fields to a state that has its position.
  void Save(store::JobState& state) const;

  const Writer* Find(uint64_t worker_id) const;
  const std::map<int, std::string>& bookmarks() const { return bookmarks_; }
  // Of the pushes in the open step.
  const std::map<int, std::string>& open_bookmarks() const { return open_bookmarks_; }
  // Those of them that have `push`, in order.
  const std::vector<peer::Commit>& open_pushes() const { return open_pushes_; }
  // As in the last Step.
  int seated_ranks() const { return seated_ranks_; }
  const std::set<int>& awaiting_values() const { return awaiting_values_; }
  const EarlyChanges& early_changes() const { return early_changes_; }
  // The job is new, and its initial values have not all arrived.
  bool starting() const { return starting_; }

 private:
  void ApplyCommit(const peer::Commit& commit, int64_t position);
  Writer& Touch(uint64_t worker_id, int64_t position);
  void NoteOpenPush(const peer::Commit& commit);

  absl::flat_hash_map<uint64_t, Writer> writers_;
  std::map<int, std::string> bookmarks_;
  std::set<int> awaiting_values_;
  bool starting_;
  EarlyChanges early_changes_;
  int seated_ranks_ = 0;

  // Of the open step.
  std::optional<int64_t> open_since_;
  absl::flat_hash_map<uint64_t, int64_t> open_sequences_;
  std::map<int, std::string> open_bookmarks_;
  std::vector<peer::Commit> open_pushes_;
};

}  // namespace paramd::server
