#include "server/leader/job_directory.h"

#include "common/base/text.h"
#include "server/records/job_identity.h"

namespace paramd::server {

Task<absl::StatusOr<JobDirectory::NameLock>> JobDirectory::LockName(const std::string& name,
                                                                    const Requester& requester) {
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(
      released_, requester, [&] { return !locked_names_.contains(name); },
      [&] { return "another change to job " + Quote(name) + ", or its recovery"; }));
  co_return NameLock(&*locked_names_.insert(name).first, [this](const std::string* locked) {
    locked_names_.erase(locked_names_.find(*locked));
    released_.Notify();
  });
}

JobDirectory::Adoption JobDirectory::BeginAdoption() {
  ++adoptions_;
  return {this, [this](const void* /*directory*/) {
            if (--adoptions_ == 0) released_.Notify();
          }};
}

Task<absl::Status> JobDirectory::AwaitNoAdoption(const Requester& requester) {
  co_return co_await context_.Await(
      released_, requester, [&] { return adoptions_ == 0; }, [] { return "a job to start"; });
}

const JobDirectory::Entry& JobDirectory::Lookup(const std::string& name) const {
  static const Entry& none = *new Entry;
  const auto found = entries_.find(name);
  return found == entries_.end() ? none : found->second;
}

absl::Status JobDirectory::CheckExists(const std::string& name, const v1::Cursor& cursor) const {
  const auto found = entries_.find(name);
  if (found != entries_.end() &&
      (cursor.job_id() == 0 || found->second.id == 0 || cursor.job_id() == found->second.id)) {
    return absl::OkStatus();
  }
  return NoSuchJob(name, cursor, Names());
}

absl::StatusOr<std::shared_ptr<RunningJob>> JobDirectory::Find(const std::string& name,
                                                               const v1::Cursor& cursor) const {
  PARAMD_RETURN_IF_ERROR(CheckExists(name, cursor));
  const Entry& entry = Lookup(name);
  PARAMD_RETURN_IF_ERROR(entry.absence);
  return entry.job;
}

std::vector<std::string> JobDirectory::Names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

void JobDirectory::Set(const std::string& name, Entry entry) {
  entries_[name] = std::move(entry);
  context_.NotifyAll();
}

void JobDirectory::Erase(const std::string& name) {
  entries_.erase(name);
  context_.NotifyAll();
}

}  // namespace paramd::server
