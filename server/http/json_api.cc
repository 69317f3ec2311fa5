#include "server/http/json_api.h"

#include <utility>

#include "absl/strings/str_split.h"
#include "common/base/encoding.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/config_json.h"
#include "nlohmann/json.hpp"

namespace paramd::server {

absl::StatusOr<ConfigMap> ApiRequest::Parameters() const {
  ConfigMap map;
  if (http.method == "POST") {
    absl::StatusOr<ConfigMap> body = ParseConfigJson(http.body);
    if (!body.ok()) return Within("the body", body.status());
    map = *std::move(body);
  }
  for (const absl::string_view item : absl::StrSplit(http.query, '&', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    const std::string key = PercentDecode(pair.first, /*plus_is_space=*/true);
    const std::string value = PercentDecode(pair.second, /*plus_is_space=*/true);
    // Protocol Buffers and JSON hold only UTF-8.
    if (!IsUtf8(key) || !IsUtf8(value)) return Invalid("the query is not UTF-8");
    if (map.fields().contains(key)) return Invalid("%s is given twice", Quote(key));
    (*map.mutable_fields())[key].set_string_value(value);
  }
  return map;
}

Json ErrorJson(const absl::Status& status) {
  return {{"code", absl::StatusCodeToString(status.code())},
          {"error", std::string(status.message())}};
}

}  // namespace paramd::server
