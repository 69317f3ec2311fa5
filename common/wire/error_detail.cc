#include "common/wire/error_detail.h"

#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/cord.h"

namespace paramd {

v1::ErrorDetail DetailOf(const absl::Status& status) {
  v1::ErrorDetail detail;
  const auto payload = status.GetPayload(kErrorDetailUrl);
  if (payload && !detail.ParseFromString(std::string(*payload))) detail.Clear();
  return detail;
}

absl::Status WithDetail(absl::Status error, const v1::ErrorDetail& detail) {
  error.SetPayload(kErrorDetailUrl, absl::Cord(detail.SerializeAsString()));
  return error;
}

absl::Status WithRefusedValue(absl::Status error, float value) {
  v1::ErrorDetail detail = DetailOf(error);
  detail.set_reason(std::isnan(value)   ? v1::ErrorDetail::REASON_VALUE_NAN
                    : std::isinf(value) ? v1::ErrorDetail::REASON_VALUE_INFINITE
                                        : v1::ErrorDetail::REASON_VALUE_TOO_LARGE);
  return WithDetail(std::move(error), detail);
}

bool IsRefusedValue(const absl::Status& status) {
  const v1::ErrorDetail::Reason reason = ReasonOf(status);
  return reason == v1::ErrorDetail::REASON_VALUE_NAN ||
         reason == v1::ErrorDetail::REASON_VALUE_INFINITE ||
         reason == v1::ErrorDetail::REASON_VALUE_TOO_LARGE;
}

}  // namespace paramd
