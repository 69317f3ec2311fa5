#include "client/cpp/files/export_form.h"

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

}  // namespace

const char* TypeName(WeightType type) {
  if (type == WeightType::kBfloat16) return "bfloat16";
  return type == WeightType::kInt8 ? "int8" : "float32";
}

absl::StatusOr<ExportForm> ExportForm::Of(const ExportOptions& options) {
  PARAMD_ASSIGN_OR_RETURN(const WeightType type, TypeNamed(options.dtype));
  return ExportForm{type};
}

}  // namespace paramd::client
