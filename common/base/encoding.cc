#include "common/base/encoding.h"

#include <iconv.h>

#include <cstdint>

#include "absl/strings/strip.h"
#include "common/base/text.h"

namespace paramd {
namespace {

// Between UTF-8 and UTF-16, where no text more than doubles.
std::optional<std::string> Recode(std::string_view bytes, const char* from, const char* to) {
  iconv_t converter = iconv_open(to, from);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  std::string output(2 * bytes.size(), '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = output.data();
  size_t in_left = bytes.size();
  size_t out_left = output.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) return std::nullopt;
  output.resize(output.size() - out_left);
  return output;
}

}  // namespace

std::optional<std::string> DecodeText(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    return Recode(bytes, "UTF-16", "UTF-8");
  }
  return std::string(absl::StripPrefix(AsAbsl(bytes), "\uFEFF"));
}

bool IsUtf8(std::string_view text) { return Recode(text, "UTF-8", "UTF-16LE").has_value(); }

}  // namespace paramd
