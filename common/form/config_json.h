#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/form/config_reader.h"

// Converts between JSON text and a configuration.
namespace paramd {

// Parses a JSON object as editors save it: UTF-8, or UTF-16 with a byte-order mark, with any line
// ends, and with comments. Refuses a key that appears twice. Blank text is an empty map.
absl::StatusOr<ConfigMap> ParseConfigJson(std::string_view text);

// One line with sorted keys.
std::string ConfigToJson(const ConfigMap& map);

}  // namespace paramd
