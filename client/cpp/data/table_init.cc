#include "client/cpp/data/table_init.h"

#include "common/base/status.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"
#include "common/form/row_initializer.h"

namespace paramd::client {

absl::StatusOr<v1::Initializer> ParseInit(const std::string& json) {
  PARAMD_ASSIGN_OR_RETURN(const ConfigMap map, ParseConfigJson(json));
  v1::Initializer init;
  PARAMD_RETURN_IF_ERROR(ReadInitializer(map, "init", init));
  PARAMD_RETURN_IF_ERROR(CheckInitializer(init));
  return init;
}

std::string InitToJson(const v1::Initializer& init) {
  ConfigMap map;
  WriteInitializer(init, map);
  return ConfigToJson(map);
}

absl::StatusOr<std::string> InitOfTable(const JobLayout& layout, const std::string& name) {
  PARAMD_ASSIGN_OR_RETURN(const int table, layout.FindTable(name));
  return InitToJson(EffectiveInitializer(layout.spec().tables(table), layout.spec().seed()));
}

}  // namespace paramd::client
