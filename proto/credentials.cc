#include "proto/credentials.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

namespace paramd {
namespace {

absl::StatusOr<Tokens> ParseTokens(const std::string& source, const std::string& text) {
  Tokens tokens;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty()) continue;
    if (line.size() > kMaxTokenBytes ||
        !std::all_of(line.begin(), line.end(), absl::ascii_isgraph)) {
      return Invalid("line %d of %s is not a token: up to %d printable ASCII characters, no spaces",
                     number, source, kMaxTokenBytes);
    }
    tokens.emplace_back(line);
  }
  if (tokens.empty()) return Invalid("%s is blank", source);
  return tokens;
}

}  // namespace

absl::Status WatchTokens(const std::string& role, const std::string& text, const std::string& file,
                         Watched<Tokens>& watched) {
  if (text.empty() && file.empty()) return absl::OkStatus();
  const SecretFiles::Source source{role + " file", file, /*holds_plain_words=*/true};
  return watched.Open({source}, [role, text](const SecretFiles& files) {
    return files.is_given(0) ? ParseTokens(files.Describe(0), files.text(0))
                             : ParseTokens(role, text);
  });
}

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

absl::StatusOr<std::shared_ptr<Credentials>> Credentials::Open(const Options& options) {
  auto made = std::make_shared<Credentials>();
  PARAMD_RETURN_IF_ERROR(
      WatchTokens("the token", options.token, options.token_file, made->tokens_));
  const bool uses_tls = !options.tls_ca.empty() || !options.tls_cert.empty() ||
                        !options.tls_key.empty() || !options.tls_server_name.empty();
  if (uses_tls) {
    PARAMD_RETURN_IF_ERROR(WatchTls(options.tls_ca.empty() ? kSystemRoots : options.tls_ca,
                                    options.tls_cert, options.tls_key, made->tls_));
  }
  made->server_name_ = options.tls_server_name;
  made->has_files_ = uses_tls || !options.token_file.empty();
  return made;
}

absl::Status Credentials::Refresh() {
  absl::Status status = tokens_.Refresh();
  status.Update(tls_.Refresh());
  return status;
}

void Credentials::RefreshIfDue() {
  if (!has_files_) return;
  const int64_t second = absl::ToUnixSeconds(absl::Now());
  if (refreshed_second_.exchange(second) != second) Refresh().IgnoreError();
}

}  // namespace paramd
