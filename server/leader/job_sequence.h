#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/leader/followers.h"
#include "server/leader/log_tracker.h"
#include "server/records/job_identity.h"
#include "server/records/job_metadata.h"
#include "server/records/ledger.h"

namespace paramd::server {

inline bool HasLog(const store::JobFile& file) {
  return file.first_spec().durability() == v1::DURABILITY_LOG;
}

// One job's records in one epoch: it gives each its position, and knows the state that they lead
// to, and whether there can be more. Not thread-safe.
class JobSequence {
 public:
  struct Opening {
    // Reads the configuration, which takes long for a large job.
    static absl::StatusOr<Opening> Read(JobIdentity identity, store::JobState state,
                                        const kernels::Backend& backend);

    JobIdentity identity;
    store::JobState state;
    JobMetadata metadata;
    // With this epoch.
    store::JobFile file = {};
    // As for SetJobFileFault.
    absl::Status job_file_fault = absl::OkStatus();
    // As in the Verdict.
    std::vector<peer::Commit> open_pushes = {};
    int seated_ranks = 0;
  };

  JobSequence(Context& context, Followers& followers, Opening opening);

  Context& context() const { return context_; }
  Followers& followers() const { return followers_; }
  const JobIdentity& identity() const { return identity_; }
  const std::string& name() const { return identity_.name; }
  // As they were when the epoch began.
  const store::JobFile& file() const { return file_; }
  const store::JobState& opening_state() const { return opening_state_; }
  absl::Time began() const { return began_; }
  const v1::JobSpec& first_spec() const { return file_.first_spec(); }
  bool is_sync() const { return first_spec().mode().has_synchronous(); }
  bool has_log() const { return HasLog(file_); }
  bool is_replicated() const { return first_spec().durability() == v1::DURABILITY_REPLICATED; }
  // How many ranks the last step before this epoch had a worker for, or 0 if that is not known.
  int seated_ranks() const { return seated_ranks_; }

  // After the records so far.
  const JobMetadata& metadata() const { return metadata_; }
  const JobRevision& revision() const { return *metadata_.revision(); }
  const Ledger& ledger() const { return ledger_; }
  int64_t position() const { return metadata_.position(); }
  int64_t step() const { return metadata_.step(); }
  store::JobState State() const { return metadata_.Save(ledger_); }
  absl::StatusOr<v1::Rates> PresentRates() const;
  v1::Cursor CursorAt(int64_t position) const;

  // Gives the record the next position, and sends it to all shards. `revised` is the revision that
  // it brings, if any. Returns as Followers::Publish.
  int64_t Append(peer::Record record, std::shared_ptr<const JobRevision> revised = nullptr);
  // What that has last returned.
  int64_t records() const { return records_; }
  // For a record that has no place in the order.
  void Publish(peer::Record record);

  // An error once the job or its epoch has ended.
  const absl::Status& ended() const { return ended_; }
  // Fails all that waits and all later requests. It sends no record.
  void End(const absl::Status& cause);
  // Fails with UNAVAILABLE while a shard or a disk keeps changes from committing.
  absl::Status CheckOpenForChange() const;
  // The same, for the disks alone.
  absl::Status StorageFault() const;
  // While job.json does not have this epoch, the job can be read but not changed. OK clears that.
  void SetJobFileFault(const absl::Status& fault);
  const absl::Status& job_file_fault() const { return job_file_fault_; }

  LogTracker& logs() { return logs_; }
  const LogTracker& logs() const { return logs_; }

  // Of the recoveries since `position`, the one that went furthest back. Null if there was none.
  // With `only_losses` those do not count that went on with the step that it was in.
  const store::Epoch* RecoverySince(int64_t position, bool only_losses = false) const;
  // Whether the job's present state follows from the one at `position`. Empty if it no longer
  // knows.
  std::optional<bool> ComesFrom(int64_t position) const;
  // Notes in `result` what recoveries have undone of what a worker has `seen`, and says if any.
  bool CountLosses(const v1::Progress& seen, v1::WriteResult& result) const;

  // Notified of every change to the job.
  Condition& changed() { return changed_; }
  // Notified only when more of it is on the disks, or cannot be, and when it ends. Many writers may
  // wait for that while others commit.
  Condition& stored() { return stored_; }
  // Notifies both.
  void NotifyStored();

 private:
  Followers::Concerns WhomItConcerns(const peer::Record& record) const;
  Context& context_;
  Followers& followers_;
  const JobIdentity identity_;
  const store::JobFile file_;
  const store::JobState opening_state_;
  const absl::Time began_ = context_.now();
  const int seated_ranks_;
  int64_t records_ = 0;
  JobMetadata metadata_;
  Ledger ledger_{opening_state_};
  LogTracker logs_;
  absl::Status ended_;
  absl::Status job_file_fault_;
  Condition changed_;
  Condition stored_;
};

}  // namespace paramd::server
