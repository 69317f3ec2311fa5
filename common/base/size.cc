#include "common/base/size.h"

#include <cmath>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"

namespace paramd {

std::optional<int64_t> ParseBytes(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(AsAbsl(text)));
  absl::string_view rest = absl::StripSuffix(lower, "b");
  const bool is_binary = absl::ConsumeSuffix(&rest, "i");
  // No prefix gives npos, and so the power 0.
  const size_t power = rest.empty() ? 0 : std::string_view("kmgt").find(rest.back()) + 1;
  if (power > 0) rest.remove_suffix(1);
  double bytes = 0;
  if ((is_binary && power == 0) || !absl::SimpleAtod(rest, &bytes)) return std::nullopt;
  bytes *= std::pow(is_binary ? 1024 : 1000, power);
  if (bytes != 0 && !(bytes >= 1 && bytes <= 0x1p60)) return std::nullopt;
  return static_cast<int64_t>(bytes);
}

}  // namespace paramd
