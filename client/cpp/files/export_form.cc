#include "client/cpp/files/export_form.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/strings/ascii.h"
#include "client/cpp/files/weight_files.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::client {
namespace {

absl::StatusOr<WeightType> TypeNamed(const std::string& name) {
  for (const WeightType type : {WeightType::kFloat32, WeightType::kBfloat16, WeightType::kInt8}) {
    if (name == TypeName(type)) return type;
  }
  if (name.empty()) return WeightType::kFloat32;
  return Invalid("an export's dtype must be 'float32', 'bfloat16' or 'int8', but is %s",
                 Quote(name));
}

bool WouldReplace(const std::string& path, const WeightFile& earlier) {
  const auto present = OpenWeightFiles(MainFileAt(path));
  return present.ok() && std::ranges::any_of(*present, [&](const WeightFile& file) {
           std::error_code unreadable;
           return std::filesystem::equivalent(file.file.path(), earlier.file.path(), unreadable);
         });
}

absl::StatusOr<ExportForm> FormAfterExport(const ExportOptions& options, const std::string& path) {
  const std::string name = QuotePath(options.since);
  PARAMD_ASSIGN_OR_RETURN(const std::deque<WeightFile> files, OpenWeightFiles(options.since));
  if (files.empty() || MetadataOf(files.front(), kStepKey).empty()) {
    return Invalid("%s is not an export, so it does not say where changes would begin", name);
  }
  const WeightFile& earlier = files.front();
  if (WouldReplace(path, earlier)) {
    return Invalid("the changes would replace %s, which they build on; choose another path", name);
  }
  PARAMD_ASSIGN_OR_RETURN(const WeightType type, TypeNamed(MetadataOf(earlier, kWeightTypeKey)));
  if (!options.dtype.empty() && options.dtype != TypeName(type)) {
    return Invalid("%s is in %s, so its changes cannot be in %s", name, TypeName(type),
                   options.dtype);
  }
  if (options.average == MetadataOf(earlier, kAverageKey).empty()) {
    return Invalid("%s was exported %s 'average', so its changes must be too", name,
                   options.average ? "without" : "with");
  }
  return ExportForm{type, MetadataOf(earlier, kCursorKey), /*follows_export=*/true};
}

}  // namespace

const char* TypeName(WeightType type) {
  if (type == WeightType::kBfloat16) return "bfloat16";
  return type == WeightType::kInt8 ? "int8" : "float32";
}

absl::StatusOr<ExportForm> ExportForm::Of(const ExportOptions& options, const std::string& path) {
  PARAMD_ASSIGN_OR_RETURN(const WeightType type, TypeNamed(options.dtype));
  if (options.since.empty()) return ExportForm{type};
  if (!options.checkpoint.empty()) {
    return Invalid("changes end at the present step, so 'since' cannot go with a checkpoint");
  }
  const bool can_be_cursor = std::ranges::all_of(options.since, absl::ascii_isprint) &&
                             !options.since.ends_with(kSafetensorsSuffix);
  if (can_be_cursor && !Exists(options.since)) return ExportForm{type, options.since};
  absl::StatusOr<ExportForm> form = FormAfterExport(options, path);
  // The user's file is at fault, not the cluster.
  return form.ok() ? form : WithCode(form.status(), absl::StatusCode::kInvalidArgument);
}

}  // namespace paramd::client
