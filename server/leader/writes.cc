#include "server/leader/writes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

bool IsRepeat(const Worker& worker, const v1::WriteId& id) {
  return id.sequence() == worker.committed_sequence && worker.result != nullptr;
}

}  // namespace

// A load revises the job without the name's lock, so it can overtake a proposal.
absl::Status AcceptedRevision::CheckFollows(const JobRevision& present) const {
  if (message.layout().revision() > present.layout.message().revision()) return absl::OkStatus();
  return absl::AbortedError("a load has changed the job meanwhile");
}

bool Writes::HasTurn(const v1::WriteHeader& header) {
  const Worker* worker = membership_.roster().Lookup(header.id().worker_id());
  if (!sequence_.ended().ok() || worker == nullptr) return true;
  if (worker->waits_for_step) return false;
  return !sequence_.is_sync() || header.has_assign() || !worker->rank || worker->fenced ||
         IsRepeat(*worker, header.id()) || !steps_.open_step().RankIsDone(*worker->rank);
}

std::string Writes::DescribeTurn() const {
  return absl::StrCat("step ", sequence_.step(),
                      ", which holds an earlier push of this rank, to close");
}

Task<absl::Status> Writes::AwaitTurn(const v1::WriteHeader& header, const Requester& requester) {
  co_return co_await context_.Await(
      sequence_.changed(), sequence_.followers().UnlessAway(requester),
      [&] { return HasTurn(header); }, [&] { return DescribeTurn(); });
}

absl::StatusOr<Worker*> Writes::FindWriter(const v1::WriteHeader& header) {
  PARAMD_RETURN_IF_ERROR(sequence_.ended());
  const v1::WriteId& id = header.id();
  const bool is_sync_push = sequence_.is_sync() && !header.has_assign();
  if (id.worker_id() == 0) {
    if (is_sync_push) return Invalid("a push to a sync job needs the worker id from OpenJob");
    if (IsChange(header.assign())) {
      return Invalid("an edit or a load needs the worker id from OpenJob");
    }
    return nullptr;
  }
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, membership_.Find(id.worker_id()));
  if (IsRepeat(*worker, id)) return worker;
  PARAMD_RETURN_IF_ERROR(worker->CheckMayWrite());
  if (id.sequence() < worker->least_sequence) {
    return Forbidden("write %d of %s has been superseded; numbers start at %d now", id.sequence(),
                     worker->Describe(), worker->least_sequence);
  }
  if (is_sync_push) {
    PARAMD_RETURN_IF_ERROR(std::exchange(worker->unreported_loss, absl::OkStatus()));
  }
  return worker;
}

Task<absl::Status> Writes::Commit(const StagedWrite& write, const AcceptedRevision* declared,
                                  const Requester& requester) {
  const absl::Time arrival = context_.now();
  const v1::WriteHeader& header = *write.header;
  const auto may_commit = [&] { return HasTurn(header) && !checkpoints_.HoldsWrites(); };
  const auto awaited = [&] {
    return HasTurn(header) ? "the disk to begin a checkpoint" : DescribeTurn();
  };
  while (true) {
    PARAMD_CO_RETURN_IF_ERROR(
        co_await context_.Await(sequence_.changed(), requester, may_commit, awaited));
    PARAMD_CO_ASSIGN_OR_RETURN(Worker * worker, FindWriter(header));
    if (IsChange(header.assign())) {
      PARAMD_CO_ASSIGN_OR_RETURN(const bool has_waited,
                                 co_await changes_.AwaitDecidable(write, *worker, requester));
      if (has_waited) continue;
    }
    co_return Order(write, declared, worker, arrival);
  }
}

absl::Status Writes::Order(const StagedWrite& write, const AcceptedRevision* declared,
                           Worker* worker, absl::Time arrival) {
  PARAMD_RETURN_IF_ERROR(sequence_.CheckOpenForChange());
  const v1::WriteHeader& header = *write.header;
  const JobLayout& layout =
      (declared != nullptr ? *declared->revision : sequence_.revision()).layout;
  peer::Record record;
  peer::Commit& commit = *record.mutable_commit();
  PARAMD_RETURN_IF_ERROR(CheckReceipts(write, layout, worker, commit));

  std::shared_ptr<const JobRevision> revised;
  if (worker != nullptr && IsRepeat(*worker, header.id())) {
    *commit.mutable_result() = *worker->result;
    commit.mutable_result()->set_repeated(true);
  } else {
    // Another write may have declared them anew since this one was staged.
    PARAMD_RETURN_IF_ERROR(layout.CheckBuffers(header.assign().buffers()));
    if (IsChange(header.assign())) {
      PARAMD_ASSIGN_OR_RETURN(revised, changes_.Order(write, *worker, commit));
      if (commit.has_jump()) checkpoints_.NoteJump(commit.jump().step());
    } else if (header.has_assign()) {
      if (declared != nullptr) {
        PARAMD_RETURN_IF_ERROR(declared->CheckFollows(sequence_.revision()));
        *commit.mutable_revision() = declared->message;
        revised = declared->revision;
      }
      OrderAssignment(write, commit);
    } else {
      PARAMD_RETURN_IF_ERROR(steps_.OrderPush(header, worker, arrival, commit));
    }
    if (worker != nullptr) {
      worker->committed_sequence = worker->least_sequence = header.id().sequence();
      worker->waits_for_step = !commit.has_result();
      worker->result =
          commit.has_result() ? std::make_shared<const v1::WriteResult>(commit.result()) : nullptr;
    }
  }

  if (worker != nullptr) {
    for (const auto& [replica, part] : commit.parts()) worker->spent_parts[replica] = part;
  }
  *commit.mutable_id() = header.id();
  sequence_.Append(std::move(record), std::move(revised));
  return absl::OkStatus();
}

// Without this, a faulty client could commit a write that some shard does not hold.
absl::Status Writes::CheckReceipts(const StagedWrite& write, const JobLayout& layout,
                                   const Worker* worker, peer::Commit& commit) const {
  const ClusterMap& map = context_.map();
  auto& parts = *commit.mutable_parts();
  parts[IndexOf(ClusterMap::leader())] = write.part;
  std::map<int, uint64_t> contents;
  if (map.is_mapped()) contents[IndexOf(ClusterMap::leader())] = write.content;
  for (const v1::Receipt& receipt : write.commit->receipts()) {
    const int replica = receipt.shard();
    if (receipt.epoch() != sequence_.identity().epoch) {
      return absl::AbortedError(
          absl::StrFormat("shard %d staged its part before the job was recovered", replica));
    }
    const uint64_t digest = write.digest ^ receipt.content();
    if (worker == nullptr || replica < 0 || replica >= map.replica_count() ||
        parts.contains(replica) ||
        receipt.seal() != sequence_.identity().Seal(digest, replica, receipt.part())) {
      return Invalid(
          "the receipt from shard %d does not fit this write: each shard gives one, and their "
          "headers must agree on the id, the options and the tensors",
          replica);
    }
    if (const auto spent = worker->spent_parts.find(replica);
        spent != worker->spent_parts.end() && receipt.part() <= spent->second) {
      return absl::AbortedError(absl::StrFormat("the stream to shard %d ended before the commit",
                                                map.PartitionOf(ReplicaId{replica})));
    }
    parts[replica] = receipt.part();
    if (map.is_mapped()) contents[replica] = receipt.content();
  }
  PARAMD_RETURN_IF_ERROR(CheckCopiesAgree(contents));

  for (int partition = 0; partition < context_.partition_count(); ++partition) {
    if (parts.contains(partition)) continue;
    for (const int tensor : write.tensors) {
      if (layout.blocks(tensor).LocalBlocks(partition) == 0) continue;
      return Invalid("the commit has no receipt from shard %d, which holds part of tensor %s",
                     partition, Quote(layout.spec().tensors(tensor).name()));
    }
  }
  return absl::OkStatus();
}

absl::Status Writes::CheckCopiesAgree(const std::map<int, uint64_t>& contents) const {
  const ClusterMap& map = context_.map();
  for (const auto& [replica, content] : contents) {
    const ReplicaId id{replica};
    const auto lacks_it = [&](ReplicaId other) { return !contents.contains(IndexOf(other)); };
    if (map.HasSibling(id, lacks_it)) {
      return Invalid("the commit has receipts from only some replicas of shard %d",
                     map.PartitionOf(id));
    }
    if (content != contents.at(map.PartitionOf(id))) {
      return Invalid(
          "the replicas of shard %d got different data; do not change arrays during a call",
          map.PartitionOf(id));
    }
  }
  return absl::OkStatus();
}

void Writes::OrderAssignment(const StagedWrite& write, peer::Commit& commit) {
  const v1::AssignOptions& assign = write.header->assign();
  const Ledger& ledger = sequence_.ledger();
  const bool is_partial = assign.initial() && assign.more();
  if (!is_partial || ledger.starting()) commit.set_action(peer::Commit::ACTION_ASSIGN);
  if (!assign.initial()) {
    changes_.NoteAssigned(write);
  } else if (commit.action() == peer::Commit::ACTION_ASSIGN) {
    std::set<int> awaiting = ledger.awaiting_values();
    awaiting.insert(commit.revision().awaiting_values().begin(),
                    commit.revision().awaiting_values().end());
    for (const int tensor : write.tensors) {
      if (awaiting.erase(tensor) > 0) commit.add_initialized(tensor);
    }
    const bool has_first_values =
        awaiting.empty() || *awaiting.begin() >= sequence_.first_spec().tensors_size();
    commit.set_completes_start(!is_partial && has_first_values);
    membership_.NoteInitialValues();
  }
  v1::WriteResult& result = *commit.mutable_result();
  *result.mutable_cursor() = sequence_.CursorAt(sequence_.position() + 1);
  result.set_step(sequence_.step());
  result.set_applied(true);
}

Task<absl::StatusOr<v1::WriteResult>> Writes::Acknowledge(uint64_t worker_id,
                                                          const v1::Progress& seen,
                                                          v1::WriteResult result,
                                                          const Requester& requester) {
  PARAMD_CO_RETURN_IF_ERROR(
      co_await durability_.AwaitDurable(result.cursor().position(), requester));
  durability_.ListFaults(*result.mutable_faults());
  const Worker* worker = membership_.roster().Lookup(worker_id);
  if (worker != nullptr && seen.position() < worker->pushes_dropped_at) {
    result.set_pushes_lost(seen.accumulated());
  }
  const auto& bookmarks = sequence_.opening_state().bookmarks();
  if (sequence_.CountLosses(seen, result) && worker != nullptr && worker->rank &&
      bookmarks.contains(*worker->rank)) {
    result.set_bookmark(bookmarks.at(*worker->rank));
  }
  co_return result;
}

Task<absl::StatusOr<std::optional<v1::WriteResult>>> Writes::Resolve(const v1::WriteId& id,
                                                                     const Requester& requester) {
  const auto is_decided = [&] {
    const Worker* worker = membership_.roster().Lookup(id.worker_id());
    return !sequence_.ended().ok() || worker == nullptr || !worker->waits_for_step ||
           worker->committed_sequence != id.sequence();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(
      sequence_.changed(), sequence_.followers().UnlessAway(requester), is_decided,
      [&] { return absl::StrCat("step ", sequence_.step(), ", which holds the push, to close"); }));
  PARAMD_CO_RETURN_IF_ERROR(sequence_.ended());
  PARAMD_CO_ASSIGN_OR_RETURN(Worker * worker, membership_.Find(id.worker_id()));
  if (IsRepeat(*worker, id)) co_return *worker->result;
  if (id.sequence() < worker->committed_sequence || id.sequence() >= kMaxStep) {
    co_return Forbidden("only the latest write of a worker can be resolved, which is %d or later",
                        worker->committed_sequence);
  }
  worker->least_sequence = std::max(worker->least_sequence, id.sequence() + 1);
  co_return std::nullopt;
}

// If the part has been committed, that record comes first and this one does nothing.
void Writes::DropPart(int replica, const peer::Notice::Abandoned& abandoned) {
  membership_.roster().NoteSpentPart(abandoned.worker_id(), replica, abandoned.part());
  peer::Record record;
  record.mutable_drop_part()->set_shard(replica);
  record.mutable_drop_part()->set_part(abandoned.part());
  sequence_.Publish(std::move(record));
}

}  // namespace paramd::server
