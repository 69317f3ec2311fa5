#include "server/checkpoint/stored_checks.h"

#include <algorithm>
#include <limits>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/shard_file.h"
#include "server/config/buffer_changes.h"
#include "server/config/names.h"
#include "server/config/policies.h"
#include "server/config/spec_changes.h"
#include "server/schedule/rate_history.h"

namespace paramd::server {
namespace {

// Leaves room for the positions of the one after it.
constexpr int64_t kLastEpoch = EpochOf(std::numeric_limits<int64_t>::max()) - 2;
constexpr int64_t kLastPosition = StartOfEpoch(kLastEpoch + 1) - 1;

absl::Status AsDataLoss(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
}

absl::Status CheckTensors(const google::protobuf::RepeatedField<int>& indices,
                          const v1::JobSpec& spec) {
  for (const int index : indices) {
    PARAMD_RETURN_IF_ERROR(CheckStoredRange("a tensor's index", index, 0, spec.tensors_size() - 1));
  }
  return absl::OkStatus();
}

absl::Status CheckState(const store::JobState& state) {
  PARAMD_RETURN_IF_ERROR(CheckStoredRange("the step", state.step(), 0, kMaxStep));
  PARAMD_RETURN_IF_ERROR(CheckStoredRange("the position", state.position(), 0, kLastPosition));
  PARAMD_RETURN_IF_ERROR(CheckStoredRange("open_since", state.open_since(), 0, state.position()));
  for (const store::RateState& rates : state.rates()) {
    PARAMD_RETURN_IF_ERROR(CheckStoredRates(rates, state.step()));
  }
  return CheckTensors(state.awaiting_values(), state.layout().spec());
}

// Cuts `specs` back to those of `before`. False unless it starts with them.
template <class Specs>
bool KeepOnly(const Specs& before, Specs& specs) {
  if (specs.size() < before.size()) return false;
  specs.DeleteSubrange(before.size(), specs.size() - before.size());
  return std::equal(before.begin(), before.end(), specs.begin(),
                    [](const auto& a, const auto& b) { return a.name() == b.name(); });
}

// A revision shares the storage of the model, so all that exists must keep its place, and all but
// buffers their size.
absl::Status CheckRevision(const peer::Revision& revision, const Model& model,
                           const kernels::Backend& backend) {
  const v1::JobLayout& before = model.layout.message();
  const v1::JobLayout& after = revision.layout();
  PARAMD_RETURN_IF_ERROR(CheckStoredLayout(after, backend).status());
  PARAMD_RETURN_IF_ERROR(CheckTensors(revision.awaiting_values(), after.spec()));
  v1::JobSpec kept = after.spec();
  const auto same_shard = [](const auto& a, const auto& b) {
    return a.first_shard() == b.first_shard() && a.block_elements() == b.block_elements();
  };
  if (after.shard_count() != before.shard_count() ||
      kept.groups_size() != before.spec().groups_size() ||
      !KeepOnly(before.spec().tensors(), *kept.mutable_tensors()) ||
      !KeepOnly(before.spec().tables(), *kept.mutable_tables()) ||
      !std::equal(before.placements().begin(), before.placements().end(),
                  after.placements().begin(), same_shard)) {
    return absl::DataLossError("a revision drops or moves a part of the job");
  }
  *kept.mutable_tensors() = KeepingBuffers(kept.tensors(), before.spec());
  for (int i = 0; i < kept.tables_size(); ++i) {
    v1::Initializer& init = *kept.mutable_tables(i)->mutable_init();
    if (init.loaded()) init = before.spec().tables(i).init();
  }
  const absl::StatusOr<JobConfig> config = JobConfig::Read(kept, backend);
  return AsDataLoss(
      Within("a revision does not fit the job",
             config.ok() ? CheckSameStorage(model.config, *config) : config.status()));
}

absl::Status CheckLoad(const peer::Commit& commit, const Model& model,
                       const kernels::Backend& backend) {
  if (commit.applied_changes().has_revision()) {
    PARAMD_RETURN_IF_ERROR(CheckRevision(commit.applied_changes().revision(), model, backend));
  }
  if (!commit.has_jump()) return absl::OkStatus();
  const peer::Jump& jump = commit.jump();
  const int64_t groups = std::ssize(model.config.groups);
  PARAMD_RETURN_IF_ERROR(CheckStoredRange("the step", jump.step(), 0, kMaxStep));
  PARAMD_RETURN_IF_ERROR(
      CheckStoredRange("the number of schedules", jump.rates_size(), groups, groups));
  for (const store::RateState& rates : jump.rates()) {
    PARAMD_RETURN_IF_ERROR(CheckStoredRates(rates, jump.step()));
    PARAMD_RETURN_IF_ERROR(AsDataLoss(RateHistory::Restore(rates).status()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckStoredManifest(const store::Manifest& manifest) {
  const int shards = manifest.state().layout().shard_count();
  PARAMD_RETURN_IF_ERROR(CheckStoredRange("the shard count", shards, 1, kMaxShards));
  PARAMD_RETURN_IF_ERROR(
      CheckStoredRange("the number of files", manifest.checkpoint().files_size(), shards, shards));
  return CheckState(manifest.state());
}

absl::Status CheckStoredJob(const store::JobFile& file) {
  if (file.epochs().empty()) return absl::DataLossError("it has no epoch");
  int64_t earliest = 0;
  for (const store::Epoch& epoch : file.epochs()) {
    PARAMD_RETURN_IF_ERROR(
        CheckStoredRange("an epoch's number", epoch.number(), earliest, kLastEpoch));
    PARAMD_RETURN_IF_ERROR(
        CheckStoredRange("an epoch's position", epoch.position(), 0, StartOfEpoch(epoch.number())));
    PARAMD_RETURN_IF_ERROR(CheckStoredRange("an epoch's step", epoch.step(), 0, kMaxStep));
    earliest = epoch.number() + 1;
  }
  v1::JobSpec spec = file.first_spec();
  PARAMD_RETURN_IF_ERROR(AsDataLoss(CompletePolicies(spec)));
  // Completing only ever adds fields.
  if (spec.ByteSizeLong() != file.first_spec().ByteSizeLong()) {
    return absl::DataLossError("its mode or checkpoint policy is incomplete");
  }
  if (const v1::Checkpoint& origin = file.origin_checkpoint(); file.has_origin_checkpoint()) {
    PARAMD_RETURN_IF_ERROR(AsDataLoss(CheckJobName(origin.job())));
    if (!IsCheckpointId(origin.id())) return absl::DataLossError("its origin is no checkpoint");
    PARAMD_RETURN_IF_ERROR(
        CheckStoredRange("the number of files", origin.files_size(), 1, kMaxShards));
  }
  return CheckState(file.origin());
}

absl::Status CheckStoredRecord(const peer::Record& record, int64_t step, const Model& model,
                               const kernels::Backend& backend) {
  switch (record.kind_case()) {
    case peer::Record::kCommit:
      if (record.commit().has_step()) {
        PARAMD_RETURN_IF_ERROR(CheckStoredRange("a step's index", record.commit().step().index(),
                                                step, std::min(step, kMaxStep - 1)));
      }
      if (record.commit().has_revision()) {
        PARAMD_RETURN_IF_ERROR(CheckRevision(record.commit().revision(), model, backend));
      }
      PARAMD_RETURN_IF_ERROR(CheckLoad(record.commit(), model, backend));
      return CheckTensors(record.commit().initialized(), model.layout.spec());
    case peer::Record::kAdvance:
      return CheckStoredRange("the step", record.advance().step(), step, kMaxStep);
    case peer::Record::kAdopt:
      return CheckRevision(record.adopt().revision(), model, backend);
    case peer::Record::kCancelStep:
      return CheckStoredRange("a cause's code", record.cancel_step().cause().code(), 1,
                              static_cast<int>(absl::StatusCode::kUnauthenticated));
    case peer::Record::kMetric:
      return absl::OkStatus();
    default:
      return absl::DataLossError("a record is of a kind that is never logged");
  }
}

}  // namespace paramd::server
