#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/storage/shard_resources.h"

namespace paramd::server {

// The ids of a table that were changed in a way that a row's time does not show: removed, assigned
// or loaded. Its memory is bounded, so it forgets the oldest. Thread-safe.
class IdJournal {
 public:
  // The ids that the record at one position has changed.
  struct Run {
    int64_t position;
    int64_t count;
  };
  struct Excerpt {
    // The journal has all that came after this position.
    int64_t floor = 0;
    std::vector<Run> runs;
    std::vector<int64_t> ids;
  };

  explicit IdJournal(const ShardResources& resources) : resources_(resources) {}
  ~IdJournal();

  // Until then it keeps nothing, since nobody could ask for it.
  void Start();
  bool has_started() const;
  // `rows` is the size of the table, beyond which a reader may as well take all of it.
  void Add(int64_t position, std::span<const int64_t> ids, int64_t rows);
  void ForgetThrough(int64_t position);

  int64_t floor() const;
  Excerpt After(int64_t position) const;

 private:
  int64_t Bytes() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void ForgetOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Makes what it has reserved fit what it holds, or else the reverse.
  void Account() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const ShardResources& resources_;
  mutable absl::Mutex mu_;
  bool has_started_ ABSL_GUARDED_BY(mu_) = false;
  int64_t floor_ ABSL_GUARDED_BY(mu_) = 0;
  std::deque<Run> runs_ ABSL_GUARDED_BY(mu_);
  std::deque<int64_t> ids_ ABSL_GUARDED_BY(mu_);
  std::vector<MemoryPool::Reservation> grains_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
