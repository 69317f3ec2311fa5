// The part of Coordinator that commits a write which gives buffers another shape or type.

#include "proto/status.h"
#include "server/config/buffer_changes.h"
#include "server/order/coordinator.h"

namespace paramd::server {

// One record has both the revision and the values, so nobody sees, and no recovery finds, a buffer
// that is between the two.
absl::Status Coordinator::CommitDeclaring(Sequencer& sequencer, StagedWrite write,
                                          const Call& call) {
  const JobIdentity& job = sequencer.identity();
  const v1::AssignOptions& assign = write.header.assign();
  // Before any lock is taken.
  PARAMD_RETURN_IF_ERROR(sequencer.AwaitTurn(write.header, feed().UnlessAway(call), nullptr));
  PARAMD_ASSIGN_OR_RETURN(const JobDirectory::NameLock name_lock, jobs_.LockName(job.name, call));
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, sequencer.job()->model());
  peer::Record record = RecordFor(job.name, job.id);
  peer::Revision& revision = *record.mutable_propose()->mutable_revision();
  PARAMD_ASSIGN_OR_RETURN(*revision.mutable_layout(), model->layout.Redeclared(assign.buffers()));
  const std::vector<int> changed = RedeclaredIn(revision.layout().spec(), model->layout.spec());
  if (changed.empty()) return sequencer.Commit(write, call);
  if (assign.initial()) revision.mutable_awaiting_values()->Add(changed.begin(), changed.end());
  write.revision = &revision;
  return broadcast_.Propose(record, feed().UnlessAway(call),
                            [&] { return sequencer.Commit(write, call); });
}

}  // namespace paramd::server
