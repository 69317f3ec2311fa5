#include "server/order/job_directory.h"

#include <utility>

#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {

absl::StatusOr<JobDirectory::NameLock> JobDirectory::LockName(const std::string& name,
                                                              const Call& call) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return !locked_names_.contains(name); },
      [&] { return "another change to job " + Quote(name) + ", or its recovery"; }));
  return NameLock(&*locked_names_.insert(name).first, [this](const std::string* locked) {
    const absl::MutexLock unlocking(&mu_);
    locked_names_.erase(locked_names_.find(*locked));
  });
}

std::optional<JobDirectory::Entry> JobDirectory::Lookup(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

absl::StatusOr<JobDirectory::Entry> JobDirectory::FindEntry(const std::string& name,
                                                            const v1::Cursor& cursor) const {
  std::optional<Entry> entry = Lookup(name);
  if (entry && (cursor.job_id() == 0 || entry->id == 0 || cursor.job_id() == entry->id)) {
    return *std::move(entry);
  }
  return NoSuchJob(name, cursor, Names());
}

absl::StatusOr<std::shared_ptr<Sequencer>> JobDirectory::Find(const std::string& name,
                                                              const v1::Cursor& cursor) const {
  PARAMD_ASSIGN_OR_RETURN(const Entry entry, FindEntry(name, cursor));
  PARAMD_RETURN_IF_ERROR(entry.absence);
  return entry.sequencer;
}

std::vector<std::string> JobDirectory::Names() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

std::vector<std::shared_ptr<Sequencer>> JobDirectory::Running() const {
  const absl::MutexLock lock(&mu_);
  std::vector<std::shared_ptr<Sequencer>> running;
  for (const auto& [name, entry] : entries_) {
    if (entry.sequencer != nullptr) running.push_back(entry.sequencer);
  }
  return running;
}

// The old entry is freed after the lock is.
void JobDirectory::Set(const std::string& name, Entry entry) {
  const absl::MutexLock lock(&mu_);
  std::swap(entries_[name], entry);
}

void JobDirectory::Erase(const std::string& name) {
  Set(name, {.absence = absl::NotFoundError("job " + Quote(name) + " was deleted")});
  const absl::MutexLock lock(&mu_);
  entries_.erase(name);
}

}  // namespace paramd::server
