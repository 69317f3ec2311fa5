#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "paramd/peer/v1/peer.pb.h"

namespace paramd::server {

namespace peer = paramd::peer::v1;
namespace store = paramd::store::v1;

// Each epoch has its own range of positions, so they only ever rise, and one tells its epoch.
inline constexpr int kEpochShift = 40;
constexpr int64_t EpochOf(int64_t position) { return position >> kEpochShift; }
constexpr int64_t StartOfEpoch(int64_t epoch) { return epoch << kEpochShift; }

// The version of what a data folder holds.
inline constexpr int kStorageFormat = 3;

// A shard's file of a checkpoint builds on at most so many others.
inline constexpr int kMaxBases = 32;
// So many copies of a job's changes may be written at once.
inline constexpr int kMaxChangeCopies = 4;
// The ids of temporary checkpoints begin with this.
inline constexpr char kSnapshotPrefix[] = "snapshot-";
// Those of the others begin with the time, in this format.
inline constexpr char kCheckpointIdTime[] = "%E4Y%m%dT%H%M%SZ";

// A position, and the job's step there.
struct LogPoint {
  int64_t position = 0;
  int64_t step = 0;
};

// Whether it is an edit or a load.
inline bool IsChange(const v1::AssignOptions& assign) {
  return assign.change_case() != v1::AssignOptions::CHANGE_NOT_SET;
}

// Whether pushes are acknowledged before their step closes, and must outlast a change of the view.
inline bool KeepsOpenSteps(const v1::JobSpec& spec) {
  return spec.mode().accumulate() > 1 && spec.durability() != v1::DURABILITY_CHECKPOINT;
}

// Sends a notice to the leader, with no lock held: its records may come back within the call.
using Notify = std::function<void(const peer::Notice&)>;

inline peer::Failure ToFailure(const absl::Status& status) {
  peer::Failure failure;
  failure.set_code(static_cast<int>(status.code()));
  failure.set_message(std::string(status.message()));
  return failure;
}

inline absl::Status FromFailure(const peer::Failure& failure) {
  return {static_cast<absl::StatusCode>(failure.code()), failure.message()};
}

}  // namespace paramd::server
