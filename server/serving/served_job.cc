#include "server/serving/served_job.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kFirstMergePause = absl::Milliseconds(1);
constexpr absl::Duration kLongestMergePause = absl::Milliseconds(200);

}  // namespace

absl::StatusOr<serving::StageResponse> ServedJob::Stage(const serving::StageRequest& request,
                                                        ChangeSource& source, const Call& call) {
  std::shared_ptr<const Model> previous;
  std::optional<StagedStep> dropped;
  int64_t staging = 0;
  {
    const absl::MutexLock lock(&mu_);
    staging = ++stagings_;
    dropped.swap(staged_);
    if (step_ != nullptr && step_->next == request.since()) previous = step_->model;
  }
  dropped.reset();

  serving::StageResponse response;
  if (!CanBuildOn(previous.get(), request.changes())) {
    response.set_needs_snapshot(true);
    return response;
  }
  PARAMD_ASSIGN_OR_RETURN(StagedStep staged,
                          BuildStep(request, std::move(previous), source, resources_, call));
  response.set_ids(staged.ids);
  const absl::MutexLock lock(&mu_);
  if (staging != stagings_) return absl::AbortedError("later changes have overtaken these");
  staged_ = std::move(staged);
  return response;
}

void ServedJob::Publish(const std::string& next, absl::Time current_at) {
  const absl::MutexLock lock(&mu_);
  if (staged_ && staged_->step.next == next) {
    // It may be the last to hold a whole copy of the job, which takes a while to free.
    tasks_.Run(Lane::kApply, [replaced = step_] {});
    StagedStep staged = *std::exchange(staged_, std::nullopt);
    ServedStep& step = staged.step;
    step.serial = step_ != nullptr ? step_->serial + 1 : 0;
    if (!staged.is_snapshot) step.deltas = step_->deltas;
    if (staged.delta.CountIds() > 0) {
      staged.delta.serial = step.serial;
      step.deltas.push_back(std::make_shared<Delta>(std::move(staged.delta)));
    }
    Show(std::move(step));
    if (staged.is_snapshot) earlier_.clear();
    if (!step_->deltas.empty() && !std::exchange(is_merging_, true)) {
      tasks_.Spawn(Lane::kApply,
                   [self = shared_from_this()](const Call& call) { return self->MergeAll(call); });
    }
  }
  if (step_ != nullptr && step_->next == next) current_at_ = current_at;
}

void ServedJob::Show(ServedStep step) {
  std::erase_if(earlier_, [](const auto& one) { return one.expired(); });
  earlier_.push_back(step_);
  step_ = std::make_shared<const ServedStep>(std::move(step));
}

Task<> ServedJob::MergeAll(const Call& call) {
  for (absl::Duration pause = kFirstMergePause; call.interruption().ok();) {
    int64_t oldest_read = 0;
    std::shared_ptr<const ServedStep> step = NextToMerge(oldest_read);
    if (step == nullptr) co_return;
    bool got_further = false;
    const absl::Status outcome = Contained([&]() -> absl::Status {
      PARAMD_ASSIGN_OR_RETURN(got_further, MergeOnce(*step, oldest_read));
      return absl::OkStatus();
    });
    step.reset();
    {
      const absl::MutexLock lock(&mu_);
      merge_outcome_ = outcome;
    }
    pause = got_further ? kFirstMergePause : std::min(2 * pause, kLongestMergePause);
    if (!got_further) (co_await call.Sleep(pause)).IgnoreError();
  }
}

std::shared_ptr<const ServedStep> ServedJob::NextToMerge(int64_t& oldest_read) {
  const absl::MutexLock lock(&mu_);
  // If nothing else holds it, the job has been dropped.
  is_merging_ = !step_->deltas.empty() && weak_from_this().use_count() > 1;
  if (!is_merging_) {
    merge_outcome_ = absl::OkStatus();
    return nullptr;
  }
  oldest_read = step_->serial;
  for (const auto& one : earlier_) {
    if (const auto read = one.lock()) oldest_read = std::min(oldest_read, read->serial);
  }
  return step_;
}

absl::StatusOr<bool> ServedJob::MergeOnce(const ServedStep& step, int64_t oldest_read) {
  const Deltas& deltas = step.deltas;
  if (const Delta& first = *deltas.front(); first.serial <= oldest_read) {
    for (size_t table = 0; table < first.tables.size(); ++table) {
      for (const RowDelta::Batch& batch : first.tables[table].batches()) {
        PARAMD_RETURN_IF_ERROR(
            batch.WriteTo(*step.model->tables[table], !resources_.row_budget.has_disk()));
      }
    }
    Replace({deltas.front()}, nullptr);
    return true;
  }
  // Behind a slow reader they pile up, and a lookup asks each. Combining those of like size keeps
  // their number to a logarithm.
  for (size_t i = deltas.size() - 1; i > 0 && deltas.size() > 2; --i) {
    if (deltas[i - 1]->CountIds() > 2 * deltas[i]->CountIds()) continue;
    absl::StatusOr<Delta> both = Delta::Combine(*deltas[i - 1], *deltas[i], resources_);
    if (!both.ok()) return false;
    Replace({deltas[i - 1], deltas[i]}, std::make_shared<Delta>(*std::move(both)));
    return true;
  }
  return false;
}

void ServedJob::Replace(const Deltas& deltas, std::shared_ptr<const Delta> by) {
  const absl::MutexLock lock(&mu_);
  ServedStep step = *step_;
  const auto found =
      std::search(step.deltas.begin(), step.deltas.end(), deltas.begin(), deltas.end());
  if (found == step.deltas.end()) return;
  const auto after = step.deltas.erase(found, found + std::ssize(deltas));
  if (by != nullptr) step.deltas.insert(after, std::move(by));
  Show(std::move(step));
}

void ServedJob::NoteOutcome(const absl::Status& outcome) {
  const absl::MutexLock lock(&mu_);
  outcome_ = outcome;
}

std::shared_ptr<const ServedStep> ServedJob::step() const {
  const absl::ReaderMutexLock lock(&mu_);
  return step_;
}

absl::Duration ServedJob::lag() const {
  const absl::ReaderMutexLock lock(&mu_);
  return std::max(resources_.executor.Now() - current_at_, absl::ZeroDuration());
}

absl::Status ServedJob::fault() const {
  const absl::ReaderMutexLock lock(&mu_);
  return merge_outcome_.ok() ? outcome_ : merge_outcome_;
}

}  // namespace paramd::server
