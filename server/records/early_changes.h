#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/records/records.h"

namespace paramd::server {

// The edits and loads that workers have made before their first push. Beyond a limit the oldest
// are forgotten. Not thread-safe.
class EarlyChanges {
 public:
  struct Writer {
    uint64_t id = 0;
    // Of the record. 0 if it is known from a saved state.
    int64_t position = 0;
  };

  explicit EarlyChanges(const store::JobState& state);
  EarlyChanges(const EarlyChanges& other);
  EarlyChanges(EarlyChanges&&) = default;
  EarlyChanges& operator=(EarlyChanges&&) = default;

  void Add(const peer::Commit& commit, int64_t position);
  void Save(store::JobState& state) const;
  std::vector<Writer> WritersOf(uint64_t fingerprint) const;

 private:
  // One write, with all who have made it.
  struct Entry {
    std::vector<uint64_t> fingerprints;
    std::vector<Writer> writers = {};
  };
  using Entries = std::list<Entry>;

  // Makes it the newest. `fingerprints` must not be empty.
  Entry& FindOrAdd(std::vector<uint64_t> fingerprints);
  void ForgetOldest();

  // The oldest first.
  Entries entries_;
  absl::flat_hash_map<uint64_t, std::vector<Entries::iterator>> by_fingerprint_;
  size_t fingerprint_count_ = 0;
};

}  // namespace paramd::server
