#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/order/checkpointer.h"
#include "server/order/folder_check.h"
#include "server/order/recovery.h"

namespace paramd::server {

// What shard 0 does beyond being a shard: it admits the others, and creates, revises and deletes
// jobs on all of them. Thread-safe.
//
// A job or revision is first proposed to every shard, and adopted only if all have the memory.
class Coordinator {
 public:
  // Stop `chores` before destroying it.
  Coordinator(peer::Hello self, Shard& shard, Chores& chores);
  // Takes up the data folder and its jobs.
  absl::Status Start();

  RecordFeed& feed() { return broadcast_.feed(); }
  const JobDirectory& jobs() const { return jobs_; }
  Checkpointer& checkpointer() { return checkpointer_; }
  Recovery& recovery() { return recovery_; }

  absl::Status OpenJob(const v1::OpenJobRequest& request, const Call& call,
                       v1::OpenJobResponse& response);
  absl::Status CloseWorker(const v1::CloseWorkerRequest& request, const Call& call);
  absl::Status ExtendJob(const v1::ExtendJobRequest& request, const Call& call,
                         v1::ExtendJobResponse& response);
  absl::Status ConfigureGroup(const v1::ConfigureGroupRequest& request, const Call& call,
                              v1::ConfigureGroupResponse& response);
  absl::Status DeleteJob(const v1::DeleteJobRequest& request, const Call& call);
  // Sequencer::Commit for an assignment with `declare`. In declaring.cc.
  absl::Status CommitDeclaring(Sequencer& sequencer, StagedWrite write, const Call& call);

  // If the follower is a new process, every job has lost a part and is recovered.
  absl::StatusOr<RecordFeed::Admission> Connect(const peer::Hello& hello);
  void Receive(int shard, const peer::Notice& notice);
  // For when shard 0 is about to stop: no job changes any more, and each gets a last checkpoint.
  absl::Status PrepareForStop(const Call& call);

 private:
  // In joining.cc.
  void WarnOfCopies(const std::string& job, v1::OpenJobResponse& response) const;
  absl::Status Join(const v1::OpenJobRequest& request, Sequencer& existing,
                    JobDirectory::NameLock name_lock, const Call& call,
                    v1::OpenJobResponse& response);

  // In opening.cc.
  void SaveBeforeReplacing(const v1::OpenJobRequest& request, const Call& call);
  absl::StatusOr<std::shared_ptr<Sequencer>> CreateInPlaceOf(
      const std::shared_ptr<Sequencer>& existing, v1::OpenJobRequest request,
      JobDirectory::NameLock& name_lock, const Call& call);
  absl::StatusOr<std::shared_ptr<Sequencer>> Create(const v1::OpenJobRequest& request,
                                                    const Call& call);
  absl::StatusOr<peer::Start> PlanStart(const v1::OpenJobRequest& request) const;

  // Returns the first step that the revision applies to.
  absl::StatusOr<int64_t> Revise(Sequencer& sequencer, const Model& present,
                                 const JobConfig& config, bool awaits_values, const Call& call);
  // Returns the feed's length with the record. Needs the name's lock.
  absl::StatusOr<int64_t> Remove(const std::string& name, bool with_checkpoints);
  absl::Status SaveAll(const Call& call);
  void KeepTime(const Call& call);
  void KeepMarksSynced(const Call& call);

  const ShardResources& resources_;
  Chores& chores_;
  Broadcast broadcast_;
  JobDirectory jobs_;
  FolderCheck folders_;
  Checkpointer checkpointer_;
  Recovery recovery_;
};

}  // namespace paramd::server
