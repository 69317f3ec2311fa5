#include "server/records/ledger.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/limits.h"

namespace paramd::server {
namespace {

// Beyond this many, the half that wrote longest ago are forgotten.
constexpr size_t kMaxWriters = 4 * kMaxWorkers;

}  // namespace

Ledger::Ledger(const store::JobState& state)
    : bookmarks_(state.bookmarks().begin(), state.bookmarks().end()),
      awaiting_values_(state.awaiting_values().begin(), state.awaiting_values().end()),
      starting_(state.starting()),
      early_changes_(state) {
  for (const store::WriterRecord& saved : state.writers()) {
    writers_[saved.worker_id()] = {
        saved.sequence(),
        saved.has_result() ? std::make_shared<v1::WriteResult>(saved.result()) : nullptr,
        saved.metric_sequence(), saved.position()};
  }
}

void Ledger::Save(store::JobState& state) const {
  state.set_open_since(open_since_.value_or(state.position()));
  state.set_starting(starting_);
  state.mutable_awaiting_values()->Add(awaiting_values_.begin(), awaiting_values_.end());
  state.mutable_bookmarks()->insert(bookmarks_.begin(), bookmarks_.end());
  early_changes_.Save(state);
  for (const auto& [id, writer] : writers_) {
    store::WriterRecord& saved = *state.add_writers();
    saved.set_worker_id(id);
    saved.set_sequence(writer.sequence);
    if (writer.result != nullptr) *saved.mutable_result() = *writer.result;
    saved.set_metric_sequence(writer.metric_sequence);
    saved.set_position(writer.position);
  }
}

const Ledger::Writer* Ledger::Find(uint64_t worker_id) const {
  const auto found = writers_.find(worker_id);
  return found == writers_.end() ? nullptr : &found->second;
}

Ledger::Writer& Ledger::Touch(uint64_t worker_id, int64_t position) {
  if (writers_.size() >= kMaxWriters) {
    std::vector<int64_t> positions;
    for (const auto& [id, writer] : writers_) positions.push_back(writer.position);
    const auto middle = positions.begin() + std::ssize(positions) / 2;
    std::nth_element(positions.begin(), middle, positions.end());
    absl::erase_if(writers_, [&](const auto& entry) { return entry.second.position < *middle; });
  }
  Writer& writer = writers_[worker_id];
  writer.position = position;
  return writer;
}

void Ledger::Apply(const peer::Record& record) {
  if (record.has_commit()) ApplyCommit(record.commit(), record.position());
  if (record.has_cancel_step()) ForgetOpenStep();
  for (const int tensor : record.adopt().revision().awaiting_values())
    awaiting_values_.insert(tensor);
  if (const v1::WriteId& id = record.metric().id(); id.worker_id() != 0) {
    Touch(id.worker_id(), record.position()).metric_sequence = id.sequence();
  }
}

void Ledger::ApplyCommit(const peer::Commit& commit, int64_t position) {
  early_changes_.Add(commit, position);
  if (commit.jump().drops_bookmarks()) bookmarks_.clear();
  for (const int tensor : commit.initialized()) awaiting_values_.erase(tensor);
  if (commit.completes_start()) starting_ = false;

  std::shared_ptr<const v1::WriteResult> result;
  const auto settle = [&](uint64_t worker_id, int64_t sequence) {
    if (worker_id == 0) return;
    Writer& writer = Touch(worker_id, position);
    // It may have assigned something since it pushed.
    if (sequence < writer.sequence) return;
    if (result == nullptr) result = std::make_shared<v1::WriteResult>(commit.result());
    writer.sequence = sequence;
    writer.result = result;
  };
  if (commit.action() == peer::Commit::ACTION_ASSIGN) {
    settle(commit.id().worker_id(), commit.id().sequence());
  } else if (commit.action() == peer::Commit::ACTION_FOLD) {
    if (!open_since_) open_since_ = position - 1;
    NoteOpenPush(commit);
  }
  if (!commit.has_step()) return;
  seated_ranks_ = commit.step().seated_ranks();
  for (const auto& [worker_id, sequence] : open_sequences_) settle(worker_id, sequence);
  for (auto& [rank, bookmark] : open_bookmarks_) bookmarks_[rank] = std::move(bookmark);
  ForgetOpenStep();
}

void Ledger::NoteOpenPush(const peer::Commit& commit) {
  open_sequences_[commit.id().worker_id()] = commit.id().sequence();
  if (commit.has_bookmark()) open_bookmarks_[commit.rank()] = commit.bookmark();
  if (commit.has_push()) open_pushes_.push_back(commit);
}

void Ledger::Reopen(int64_t open_since, const std::vector<peer::Commit>& pushes) {
  if (!pushes.empty()) open_since_ = open_since;
  for (const peer::Commit& push : pushes) NoteOpenPush(push);
}

void Ledger::ForgetOpenStep() {
  open_pushes_.clear();
  open_since_.reset();
  open_sequences_.clear();
  open_bookmarks_.clear();
}

}  // namespace paramd::server
