#include "common/net/watched.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "common/base/file.h"
#include "common/base/text.h"

namespace paramd {
namespace {

// A system's whole bundle of roots is about a twentieth of this.
constexpr size_t kMaxSecretBytes = size_t{4} << 20;

// Not by its size, since it may be a pipe. Errors leave the path to the caller.
absl::StatusOr<std::string> ReadToEnd(const std::string& path) {
  const auto close = [](std::FILE* open) { std::fclose(open); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  if (file == nullptr) return Invalid("%s", std::generic_category().message(errno));
  std::string text;
  std::array<char, 4096> block{};
  while (const size_t got = std::fread(block.data(), 1, block.size(), file.get())) {
    text.append(block.data(), got);
    if (text.size() > kMaxSecretBytes)
      return Invalid("it is over %s", FormatBytes(kMaxSecretBytes));
  }
  if (std::ferror(file.get()) != 0) return Invalid("%s", std::generic_category().message(errno));
  return text;
}

}  // namespace

SecretFiles::SecretFiles(std::vector<Source> sources) : sources_(std::move(sources)) {
  // The process may change its folder later.
  for (Source& source : sources_) {
    std::error_code error;
    const Path absolute = std::filesystem::absolute(source.path, error);
    if (!source.path.empty() && !error) source.path = absolute;
  }
}

absl::StatusOr<bool> SecretFiles::Read() {
  std::vector<std::string> texts(sources_.size());
  for (int i = 0; i < std::ssize(sources_); ++i) {
    if (!is_given(i)) continue;
    if (std::error_code error;
        !texts_.empty() && std::filesystem::is_other(sources_[i].path, error)) {
      texts[i] = texts_[i];  // A pipe can be read only once.
      continue;
    }
    absl::StatusOr<std::string> text = ReadToEnd(sources_[i].path);
    if (!text.ok()) return Within("cannot read " + Describe(i), text.status());
    texts[i] = *std::move(text);
  }
  return std::exchange(texts_, texts) != texts;
}

std::string SecretFiles::Describe(int i) const {
  // Such a mistake must not copy the secret into a log.
  if (sources_[i].path.find("-----BEGIN") != std::string::npos) {
    return sources_[i].role + " (give the name of a file, not its contents)";
  }
  if (std::error_code error; sources_[i].holds_plain_words && texts_.empty() &&
                             !std::filesystem::exists(sources_[i].path, error)) {
    return sources_[i].role + " (whose name is not shown, in case it is the secret itself)";
  }
  return sources_[i].role + " " + QuotePath(sources_[i].path);
}

}  // namespace paramd
