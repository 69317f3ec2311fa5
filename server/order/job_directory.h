#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/order/sequencer.h"

namespace paramd::server {

// Shard 0's jobs by name. Thread-safe. No other lock is taken under its own.
class JobDirectory {
 public:
  struct Entry {
    // 0 if its job.json is unreadable.
    uint64_t id = 0;
    // Null while the job is being recovered, or if it is lost. `absence` then says which.
    std::shared_ptr<Sequencer> sequencer = nullptr;
    absl::Status absence = absl::OkStatus();
    // Tells the recovery that is in charge of it from earlier ones.
    uint64_t recovery = 0;
    // Set while the recovery waits for a log: the last step that was acknowledged.
    std::optional<int64_t> awaited_step = std::nullopt;
    // When a shard's progress last became the `absence`.
    absl::Time progress_told_at = absl::InfinitePast();
  };

  // Held while a job of some name is created, revised, recovered or deleted, or its files change.
  using NameLock = std::shared_ptr<const std::string>;
  absl::StatusOr<NameLock> LockName(const std::string& name, const Call& call);

  std::optional<Entry> Lookup(const std::string& name) const;
  // 0 if there is no such job.
  uint64_t IdOf(const std::string& name) const { return Lookup(name).value_or(Entry()).id; }
  // With an id in the cursor, finds only that very job.
  absl::StatusOr<Entry> FindEntry(const std::string& name, const v1::Cursor& cursor) const;
  // The same for a job that is running.
  absl::StatusOr<std::shared_ptr<Sequencer>> Find(const std::string& name,
                                                  const v1::Cursor& cursor) const;
  std::vector<std::string> Names() const;
  std::vector<std::shared_ptr<Sequencer>> Running() const;

  // These need Broadcast::membership.
  void Set(const std::string& name, Entry entry);
  void Erase(const std::string& name);

 private:
  mutable absl::Mutex mu_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mu_);
  std::set<std::string> locked_names_;
};

}  // namespace paramd::server
