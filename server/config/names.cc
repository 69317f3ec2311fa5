#include "server/config/names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

absl::Status CheckText(const char* what, std::string_view name, size_t max_bytes) {
  if (name.empty()) return Invalid("a %s needs a name", what);
  if (name.size() > max_bytes) {
    return Invalid("the %s name %s has %d bytes; the limit is %d", what, Quote(name), name.size(),
                   max_bytes);
  }
  if (std::any_of(name.begin(), name.end(), absl::ascii_iscntrl)) {
    return Invalid("the %s name %s has a control character", what, Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckJobName(std::string_view name) {
  PARAMD_RETURN_IF_ERROR(CheckText("job", name, kMaxShortNameBytes));
  if (name.starts_with('.') || name.find_first_of("/\\") != std::string_view::npos) {
    return Invalid("the job name %s may not start with a dot or have a slash", Quote(name));
  }
  return absl::OkStatus();
}

absl::Status CheckParameterName(std::string_view name) {
  PARAMD_RETURN_IF_ERROR(CheckText("tensor or table", name, kMaxTensorNameBytes));
  for (const absl::string_view part : absl::StrSplit(AsAbsl(name), absl::ByAnyChar("/\\"))) {
    if (part == "..") return Invalid("the name %s may not have '..' between slashes", Quote(name));
  }
  return absl::OkStatus();
}

absl::Status CheckTag(std::string_view tag) {
  PARAMD_RETURN_IF_ERROR(CheckText("tag", tag, kMaxShortNameBytes));
  if (tag == kLatestCheckpoint || std::all_of(tag.begin(), tag.end(), absl::ascii_isdigit)) {
    return Invalid("%s cannot be a tag, since it already means a checkpoint", Quote(tag));
  }
  return absl::OkStatus();
}

absl::Status CheckLabel(const char* what, std::string_view name) {
  return CheckText(what, name, kMaxShortNameBytes);
}

}  // namespace paramd::server
