#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/string_view.h"

// Wording for errors and logs.
namespace paramd {

// Some distributions build Abseil with a string_view of its own.
inline absl::string_view AsAbsl(std::string_view text) { return {text.data(), text.size()}; }

// A user's text in single quotes, with control characters escaped, and cut short if long.
std::string Quote(std::string_view text);
// At most `max_bytes` of `text` and an ellipsis, cut between characters.
std::string Shorten(std::string_view text, size_t max_bytes);

// "[3, 4]"
std::string FormatShape(std::span<const int64_t> shape);
// "1.5 GiB"
std::string FormatBytes(int64_t bytes);
// The shortest digits that read back as `value`.
std::string FormatNumber(double value);
// "1 shard", "2 shards"
std::string Count(int64_t count, std::string_view noun);

// Ends an error about the unknown `name`: "; did you mean 'x'?" if one of `known` is close,
// otherwise "; known: 'x', 'y'".
std::string Suggest(std::string_view name, const std::vector<std::string>& known);

}  // namespace paramd
