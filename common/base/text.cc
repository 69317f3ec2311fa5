#include "common/base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace paramd {
namespace {

constexpr size_t kMaxQuotedBytes = 160;
constexpr size_t kMaxNamesListed = 24;

// Levenshtein's distance.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string Comparable(std::string_view name) {
  return absl::AsciiStrToLower(AsAbsl(name.substr(0, kMaxQuotedBytes)));
}

}  // namespace

std::string Shorten(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  const auto continues_character = [](char byte) { return (byte & 0xC0) == 0x80; };
  while (max_bytes > 0 && continues_character(text[max_bytes])) --max_bytes;
  return std::string(text.substr(0, max_bytes)) + "...";
}

std::string Quote(std::string_view text) {
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(Shorten(text, kMaxQuotedBytes)), "'");
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", Shorten(absl::StrJoin(shape, ", "), kMaxQuotedBytes), "]");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double scaled = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; scaled >= 1024; ++unit) scaled /= 1024;
  return absl::StrFormat("%.1f %s", scaled, kUnits[unit]);
}

std::string FormatNumber(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "infinity" : "-infinity";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string Count(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", AsAbsl(noun), count == 1 ? "" : "s");
}

std::string Suggest(std::string_view name, const std::vector<std::string>& known) {
  if (known.empty()) return "; there are none";
  const std::string wanted = Comparable(name);
  const std::string* nearest = nullptr;
  size_t nearest_distance = 0;
  for (const std::string& candidate : known) {
    const std::string offered = Comparable(candidate);
    const size_t distance = EditDistance(wanted, offered);
    const bool close = distance <= (std::max(wanted.size(), offered.size()) + 1) / 3 ||
                       (wanted.size() >= 4 && absl::StrContains(offered, wanted));
    if (close && (nearest == nullptr || distance < nearest_distance)) {
      nearest = &candidate;
      nearest_distance = distance;
    }
  }
  if (nearest != nullptr) return absl::StrCat("; did you mean ", Quote(*nearest), "?");
  std::string list = "; known: ";
  for (size_t i = 0; i < known.size() && i < kMaxNamesListed; ++i) {
    absl::StrAppend(&list, i > 0 ? ", " : "", Quote(known[i]));
  }
  if (known.size() > kMaxNamesListed) {
    absl::StrAppend(&list, " and ", known.size() - kMaxNamesListed, " more");
  }
  return list;
}

}  // namespace paramd
