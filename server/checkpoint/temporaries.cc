#include "server/checkpoint/temporaries.h"

#include <utility>

#include "common/base/text.h"
#include "server/checkpoint/data_folder.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kWaitForEarlierCopies = absl::Seconds(2);

// So little that slow readers leave a checkpoint the memory for its copies.
constexpr int64_t kShareBesideDisk = 32;

absl::Status Gone() {
  return absl::NotFoundError(
      "the snapshot is gone: the call that opened it has ended, or a shard has restarted");
}

}  // namespace

void Temporaries::Expect(const std::string& id) {
  const absl::MutexLock lock(&mu_);
  entries_[id];
}

Canceller Temporaries::WhileExpected(const std::string& id) {
  const absl::MutexLock lock(&mu_);
  if (const auto found = entries_.find(id); found != entries_.end()) return found->second.dropped;
  Canceller dropped;
  dropped.Cancel(Gone());
  return dropped;
}

Task<absl::StatusOr<Temporaries::Temporary>> Temporaries::Make(int64_t bytes, bool prefers_memory,
                                                               const Call& call) {
  Temporary temporary;
  if (const DataFolder* const data = resources_.folder; data != nullptr) {
    if (prefers_memory) {
      temporary.share = {this,
                         [this, bytes](const void* /*temporaries*/) { shared_bytes_ -= bytes; }};
      if ((shared_bytes_ += bytes) <= resources_.memory.limit_bytes() / kShareBesideDisk)
        temporary.memory = resources_.memory.TryCopy(bytes);
      if (temporary.memory) co_return temporary;
      temporary.share.reset();
    }
    PARAMD_CO_ASSIGN_OR_RETURN(temporary.file, data->files().Temporary(data->root()));
    co_return temporary;
  }
  // It waits a moment for one that a reader has just finished with.
  const auto is_settled = [&] {
    // First, since the last of them may go in between.
    const bool may_wait = live_ > 0;
    temporary.memory = resources_.memory.TryCopy(bytes);
    return temporary.memory || !may_wait;
  };
  const Call brief = call.Until(resources_.executor.Now() + kWaitForEarlierCopies);
  (co_await brief.Await(resources_.memory.freed(), is_settled, [] { return ""; })).IgnoreError();
  if (!temporary.memory) {
    co_return Exhausted("a copy of the job takes %s, which the memory limit of %s cannot spare",
                        FormatBytes(bytes), FormatBytes(resources_.memory.limit_bytes()));
  }

  co_return temporary;
}

void Temporaries::Keep(const std::string& id, Temporary temporary) {
  const auto free = [this](const Temporary* freed) {
    delete freed;
    --live_;
    resources_.memory.freed().NotifyAll();
  };
  ++live_;
  const std::shared_ptr<const Temporary> kept(new Temporary(std::move(temporary)), free);
  const absl::MutexLock lock(&mu_);
  if (const auto found = entries_.find(id); found != entries_.end()) found->second.kept = kept;
}

absl::StatusOr<std::shared_ptr<const Temporaries::Temporary>> Temporaries::Find(
    const std::string& id) {
  const absl::MutexLock lock(&mu_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.kept == nullptr) return Gone();
  return found->second.kept;
}

// The file is closed after the lock is released.
void Temporaries::Drop(const std::string& id) {
  mu_.Lock();
  const auto entry = entries_.extract(id);
  mu_.Unlock();
  if (!entry.empty()) entry.mapped().dropped.Cancel(Gone());
}

void Temporaries::DropAll() {
  mu_.Lock();
  const auto entries = std::exchange(entries_, {});
  mu_.Unlock();
  for (const auto& [id, entry] : entries) entry.dropped.Cancel(Gone());
}

}  // namespace paramd::server
