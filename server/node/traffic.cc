#include "server/node/traffic.h"

#include "common/wire/error_detail.h"
#include "google/protobuf/descriptor.h"

namespace paramd::server {
namespace {

constexpr std::array<std::string_view, 9> kRefusals = {"invalid",     "not_finite", "unknown_job",
                                                       "forbidden",   "memory",     "timeout",
                                                       "unavailable", "late",       "other"};

std::string_view RefusalOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
      return IsRefusedValue(status) ? "not_finite" : "invalid";
    case absl::StatusCode::kNotFound:
      return "unknown_job";
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kPermissionDenied:
      return "forbidden";
    case absl::StatusCode::kResourceExhausted:
      return "memory";
    case absl::StatusCode::kDeadlineExceeded:
      return "timeout";
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kAborted:
      return "unavailable";
    default:
      return "other";
  }
}

}  // namespace

Traffic::Traffic() {
  const auto* service =
      v1::PushRequest::descriptor()->file()->FindServiceByName("ParameterService");
  for (int i = 0; i < service->method_count(); ++i) {
    const auto& name = service->method(i)->name();
    calls_.try_emplace(std::string_view(name.data(), name.size()));
  }
  for (const std::string_view reason : kRefusals) refused_pushes_.try_emplace(reason);
}

void Traffic::CountCall(std::string_view method, absl::StatusCode code,
                        std::chrono::nanoseconds took) {
  const auto found = calls_.find(method);
  if (found == calls_.end()) return;
  found->second.latency.Observe(std::chrono::ceil<std::chrono::microseconds>(took).count());
  ++found->second.by_code[static_cast<int>(code)];
}

void Traffic::CountPush(const absl::Status& status, const v1::WriteResult& result) {
  if (!status.ok()) {
    ++refused_pushes_.at(RefusalOf(status));
  } else if (result.late() && !result.repeated()) {
    ++refused_pushes_.at("late");
  }
}

}  // namespace paramd::server
