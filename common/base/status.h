#pragma once

#include <exception>
#include <new>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_format.h"

#define PARAMD_RETURN_IF_ERROR(expression)                                \
  do {                                                                    \
    if (absl::Status paramd_status = (expression); !paramd_status.ok()) { \
      return paramd_status;                                               \
    }                                                                     \
  } while (false)

#define PARAMD_CONCAT_NOW(a, b) a##b
#define PARAMD_CONCAT(a, b) PARAMD_CONCAT_NOW(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define PARAMD_ASSIGN_OR_RETURN_AS(holder, target, expression) \
  auto holder = (expression);                                  \
  if (!holder.ok()) return holder.status();                    \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)
#define PARAMD_ASSIGN_OR_RETURN(target, expression) \
  PARAMD_ASSIGN_OR_RETURN_AS(PARAMD_CONCAT(paramd_result_, __LINE__), target, expression)

// Makes, passes on and rewords errors.
namespace paramd {

template <class... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

template <class... Args>
absl::Status Forbidden(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

template <class... Args>
absl::Status Exhausted(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::ResourceExhaustedError(absl::StrFormat(format, args...));
}

// Turns what work() throws into a status.
template <class Work>
absl::Status Contained(const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the system refused memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

// An error with another code and message, and the same payloads. These carry its typed cause, so
// use this or the next three wherever an error is made from another.
inline absl::Status Restated(const absl::Status& error, absl::StatusCode code,
                             absl::string_view message) {
  absl::Status restated(code, message);
  error.ForEachPayload(
      [&](absl::string_view url, const absl::Cord& payload) { restated.SetPayload(url, payload); });
  return restated;
}

// These three leave OK as it is.
inline absl::Status WithCode(const absl::Status& status, absl::StatusCode code) {
  return status.ok() ? status : Restated(status, code, status.message());
}

inline absl::Status WithMessage(const absl::Status& status, absl::string_view message) {
  return Restated(status, status.code(), message);
}

// Puts `context` and a colon before an error's message.
inline absl::Status Within(absl::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return WithMessage(status, absl::StrFormat("%s: %s", context, status.message()));
}

}  // namespace paramd
