#pragma once

#include "absl/status/status.h"
#include "paramd/v1/service.pb.h"

// The typed cause of an error: an ErrorDetail, which a status carries as a payload.
namespace paramd {

// The payload's key, and the type's name on the wire.
inline constexpr char kErrorDetailUrl[] = "type.googleapis.com/paramd.v1.ErrorDetail";

// Empty if the status has none.
v1::ErrorDetail DetailOf(const absl::Status& status);
absl::Status WithDetail(absl::Status error, const v1::ErrorDetail& detail);

inline v1::ErrorDetail::Reason ReasonOf(const absl::Status& status) {
  return DetailOf(status).reason();
}

// Whether a shard gave the error, as opposed to a lost connection or a local timeout.
inline bool IsFromServer(const absl::Status& status) { return DetailOf(status).has_shard(); }

// Marks the error as the refusal of `value`, which is NaN, infinite or too large.
absl::Status WithRefusedValue(absl::Status error, float value);
bool IsRefusedValue(const absl::Status& status);

}  // namespace paramd
