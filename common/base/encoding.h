#pragma once

#include <optional>
#include <string>
#include <string_view>

// The character encodings of text.
namespace paramd {

// A text file's bytes as UTF-8 without a byte-order mark. A file with UTF-16's mark, as Windows
// PowerShell writes it, is converted, and gives null if it is damaged.
std::optional<std::string> DecodeText(std::string_view bytes);

bool IsUtf8(std::string_view text);

}  // namespace paramd
