#include "client/cpp/session/compression_options.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/config_json.h"
#include "common/wire/compression.h"

namespace paramd::client {

absl::StatusOr<std::optional<CompressionOptions>> ParseCompression(std::string_view json) {
  const absl::StatusOr<ConfigMap> map = ParseConfigJson(json);
  if (!map.ok()) return Within("compression", map.status());
  ConfigReader reader(*map, "compression");
  if (!map->fields().empty() && !reader.Has("type")) reader.Fail("'type' is missing");
  const std::string_view type = reader.Choice("type", {"none", "int8", "int4", "topk"});
  PARAMD_RETURN_IF_ERROR(reader.fault());
  if (type == "none") {
    PARAMD_RETURN_IF_ERROR(reader.Finish());
    return std::nullopt;
  }

  CompressionOptions options;
  options.type = type;
  options.push.set_bits(type == "int8" ? 8 : 4);
  options.pull = options.push;
  if (type == "topk") {
    const auto read = [&](const char* key, int fallback, int least, int most) {
      return static_cast<int>(reader.Integer(key, fallback, least, most));
    };
    options.push.set_keep(read("keep", 64, 1, kTopKGroup));
    options.push.set_bits(read("bits", 2, 2, 8));
    // A step changes what any of its workers has kept.
    options.pull.set_keep(
        read("pull_keep", std::min(4 * options.push.keep(), kTopKGroup), 1, kTopKGroup));
    options.pull.set_bits(std::max(options.push.bits(), 4));
    if (!CheckCodec(options.push).ok()) reader.Fail("'bits' must be 2, 4 or 8");
  }
  const double decay = reader.Number("decay", 1);
  if (!(decay >= 0 && decay <= 1))
    reader.Fail("'decay' must be in [0, 1], but is " + FormatNumber(decay));
  options.decay = static_cast<float>(decay);
  PARAMD_RETURN_IF_ERROR(reader.Finish());
  return options;
}

}  // namespace paramd::client
