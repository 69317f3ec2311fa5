#include "server/config/policies.h"

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

constexpr double kMaxSeconds = 1e9;

absl::Status CheckCount(const char* key, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid("'%s' must be in [%d, %d], but is %d", key, least, most, value);
}

absl::Status CheckSeconds(const char* key, double value) {
  if (value >= 0 && value <= kMaxSeconds) return absl::OkStatus();
  return Invalid("'%s' must be 0 to %s seconds, but is %s", key, FormatNumber(kMaxSeconds),
                 FormatNumber(value));
}

absl::Status CompleteSync(v1::Mode::Sync& sync) {
  if (sync.min_workers() == 0) sync.set_min_workers(1);
  if (sync.max_workers() == 0) sync.set_max_workers(sync.workers());
  if (sync.start_timeout_seconds() == 0)
    sync.set_start_timeout_seconds(kDefaultStartTimeoutSeconds);
  PARAMD_RETURN_IF_ERROR(CheckCount("workers", sync.workers(), 1, kMaxWorkers));
  PARAMD_RETURN_IF_ERROR(CheckCount("min_workers", sync.min_workers(), 1, sync.workers()));
  PARAMD_RETURN_IF_ERROR(
      CheckCount("max_workers", sync.max_workers(), sync.workers(), kMaxWorkers));
  if (sync.quorum() != 0) {
    PARAMD_RETURN_IF_ERROR(
        CheckCount("quorum", sync.quorum(), sync.min_workers(), sync.max_workers()));
  }
  PARAMD_RETURN_IF_ERROR(CheckSeconds("grace", sync.grace_seconds()));
  if (sync.grace_seconds() > 0 && sync.quorum() == 0) return Invalid("'grace' needs a 'quorum'");
  PARAMD_RETURN_IF_ERROR(CheckSeconds("round_timeout", sync.round_timeout_seconds()));
  return CheckSeconds("start_timeout", sync.start_timeout_seconds());
}

absl::Status CompleteMode(v1::Mode& mode) {
  if (mode.accumulate() == 0) mode.set_accumulate(1);
  PARAMD_RETURN_IF_ERROR(CheckCount("accumulate", mode.accumulate(), 1, kMaxAccumulation));
  if (mode.has_synchronous()) return CompleteSync(*mode.mutable_synchronous());
  return CheckCount("max_staleness", mode.mutable_asynchronous()->max_staleness(), 0, kMaxStep);
}

absl::Status CompleteCheckpoints(v1::CheckpointPolicy& policy) {
  if (!policy.has_every_seconds()) policy.set_every_seconds(kDefaultCheckpointSeconds);
  if (policy.keep() == 0) policy.set_keep(kDefaultKeptCheckpoints);
  PARAMD_RETURN_IF_ERROR(CheckCount("every_steps", policy.every_steps(), 0, kMaxStep));
  PARAMD_RETURN_IF_ERROR(CheckSeconds("every_seconds", policy.every_seconds()));
  return CheckCount("keep", policy.keep(), 1, kMaxKeptCheckpoints);
}

}  // namespace

absl::Status CompletePolicies(v1::JobSpec& spec) {
  if (!v1::Durability_IsValid(spec.durability())) {
    return Invalid("unknown durability %d", static_cast<int>(spec.durability()));
  }
  if (spec.durability() == v1::DURABILITY_UNSPECIFIED)
    spec.set_durability(v1::DURABILITY_CHECKPOINT);
  PARAMD_RETURN_IF_ERROR(Within("mode", CompleteMode(*spec.mutable_mode())));
  return Within("checkpoints", CompleteCheckpoints(*spec.mutable_checkpoints()));
}

}  // namespace paramd::server
