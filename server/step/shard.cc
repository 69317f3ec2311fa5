#include "server/step/shard.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

absl::Status NoSuchJob(const std::string& name, const v1::Cursor& cursor,
                       const std::vector<std::string>& known) {
  if (cursor.job_id() == 0) {
    return absl::NotFoundError(absl::StrCat("unknown job ", Quote(name), Suggest(name, known)));
  }
  return absl::NotFoundError(absl::StrCat(
      "job ", Quote(name), " is gone: it was deleted or replaced, or the server has restarted"));
}

std::optional<peer::Notice> Shard::Receive(const peer::Record& record) {
  if (record.has_propose()) return Propose(record);
  if (record.has_adopt()) {
    Adopt(record);
  } else if (record.has_withdraw()) {
    const absl::MutexLock lock(&mu_);
    proposals_.erase(record.job());
  } else if (record.has_delete_job()) {
    Delete(record);
  } else if (const auto job = Lookup(record.job()); job && job->identity().id == record.job_id()) {
    job->Receive(record);
  }
  return std::nullopt;
}

peer::Notice Shard::Propose(const peer::Record& record) {
  Model::Options options{.awaits_values = record.propose().awaits_values()};
  std::shared_ptr<const Model> present;
  if (const std::shared_ptr<ShardJob> job = Lookup(record.job())) {
    present = job->model().value_or(nullptr);
    if (job->identity().id == record.job_id()) {
      options.previous = present.get();
    } else if (present != nullptr) {
      options.credit_bytes = present->MemoryBytes();
    }
  }
  absl::StatusOr<std::shared_ptr<const Model>> model =
      Model::Create(record.propose().layout(), options, resources_);

  Proposal proposal{record, model.value_or(nullptr)};
  proposal.verdict.mutable_verdict()->set_proposal(record.propose().number());
  *proposal.verdict.mutable_verdict()->mutable_refusal() = ToFailure(model.status());
  const absl::MutexLock lock(&mu_);
  return (proposals_[record.job()] = std::move(proposal)).verdict;
}

void Shard::Adopt(const peer::Record& record) {
  Proposal proposal;
  {
    const absl::MutexLock lock(&mu_);
    auto node = proposals_.extract(record.job());
    if (node.empty() || node.mapped().model == nullptr) return;
    proposal = std::move(node.mapped());
  }
  const peer::Propose& propose = proposal.record.propose();
  if (propose.layout().revision() > 1) {
    if (const auto job = Lookup(record.job())) job->Receive(record, std::move(proposal.model));
    return;
  }
  const v1::JobSpec& spec = propose.layout().spec();
  spdlog::info("job {} created at step {}: {}, {}, {} on this shard", Quote(record.job()),
               propose.start_step(), Count(spec.tensors_size(), "tensor"),
               Count(spec.tables_size(), "table"), FormatBytes(proposal.model->MemoryBytes()));
  Install(record.job(),
          std::make_shared<ShardJob>(JobIdentity{record.job(), record.job_id(), propose.secret()},
                                     propose.start_step(), std::move(proposal.model), resources_,
                                     notify_),
          absl::NotFoundError(absl::StrCat("job ", Quote(record.job()), " was replaced")));
}

void Shard::Delete(const peer::Record& record) {
  if (!record.delete_job().has_cause()) {
    spdlog::info("job {} deleted", Quote(record.job()));
    return Install(record.job(), nullptr,
                   absl::NotFoundError(absl::StrCat("job ", Quote(record.job()), " was deleted")));
  }
  const absl::Status cause = FromFailure(record.delete_job().cause());
  spdlog::error("{}", std::string(cause.message()));
  Install(record.job(), nullptr, cause);
}

void Shard::Install(const std::string& name, std::shared_ptr<ShardJob> job,
                    const absl::Status& cause) {
  std::shared_ptr<ShardJob> previous;
  {
    const absl::MutexLock lock(&mu_);
    std::erase_if(retired_, [](const auto& retired) { return retired->finished(); });
    if (auto node = jobs_.extract(name)) previous = retired_.emplace_back(std::move(node.mapped()));
    if (job != nullptr) jobs_[name] = std::move(job);
    lost_.erase(name);
    if (absl::IsDataLoss(cause)) lost_[name] = cause;
  }
  if (previous == nullptr) return;
  previous->Close(cause);
  resources_.memory.Trim();
}

std::shared_ptr<ShardJob> Shard::Lookup(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto found = jobs_.find(name);
  return found == jobs_.end() ? nullptr : found->second;
}

absl::StatusOr<std::shared_ptr<ShardJob>> Shard::Find(const std::string& name,
                                                      const v1::Cursor& cursor) const {
  std::shared_ptr<ShardJob> job = Lookup(name);
  if (job != nullptr && (cursor.job_id() == 0 || cursor.job_id() == job->identity().id)) return job;
  const absl::MutexLock lock(&mu_);
  if (const auto lost = lost_.find(name); lost != lost_.end()) return lost->second;
  std::vector<std::string> known;
  for (const auto& [other, unused] : jobs_) known.push_back(other);
  return NoSuchJob(name, cursor, known);
}

std::vector<peer::Notice> Shard::PendingNotices() const {
  std::vector<peer::Notice> notices;
  const absl::MutexLock lock(&mu_);
  for (const auto& [name, proposal] : proposals_) notices.push_back(proposal.verdict);
  for (const auto& [name, job] : jobs_) {
    for (peer::Notice& notice : job->PendingNotices()) notices.push_back(std::move(notice));
  }
  return notices;
}

void Shard::DropAll(const absl::Status& cause) {
  std::vector<std::shared_ptr<ShardJob>> jobs;
  {
    const absl::MutexLock lock(&mu_);
    jobs = std::exchange(retired_, {});
    for (auto& [name, job] : std::exchange(jobs_, {})) jobs.push_back(std::move(job));
    proposals_.clear();
    lost_.clear();
  }
  for (const auto& job : jobs) job->Close(cause);
  for (const auto& job : jobs) {
    while (!job->finished()) absl::SleepFor(absl::Milliseconds(1));
  }
  resources_.memory.Trim();
}

}  // namespace paramd::server
