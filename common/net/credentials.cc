#include "common/net/credentials.h"

#include <algorithm>
#include <cstdlib>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/base/encoding.h"
#include "common/base/file.h"
#include "common/base/text.h"
#include "common/net/address.h"

namespace paramd {
namespace {

absl::Status CheckIsFolder(const std::string& folder) {
  std::error_code error;
  if (folder.empty() || std::filesystem::is_directory(folder, error)) return absl::OkStatus();
  const bool may_be_token =
      folder.size() >= kMinAcceptedTokenBytes && std::ranges::all_of(folder, absl::ascii_isalnum);
  return Invalid(
      "cannot read the credentials folder %s: %s; `paramd credentials DIR` makes one",
      may_be_token ? "(whose name is not shown, in case it is a token)" : QuotePath(folder),
      error ? error.message() : "it is a file");
}

// The argument, else the variable or the folder's `file`. Without a `file` the folder has no say.
std::string ChooseSetting(const Credentials::Given& given,
                          const std::optional<std::string>& argument, const char* variable,
                          const char* file = nullptr) {
  if (argument) return *argument;
  const Path folder = given.Folder();
  std::string from_variable = FromEnvironment(variable);
  if (file == nullptr || folder.empty()) return from_variable;
  return given.folder || from_variable.empty() ? (folder / file).string() : from_variable;
}

}  // namespace

absl::StatusOr<Tokens> ParseTokens(const std::string& source, const std::string& bytes,
                                   size_t min_bytes) {
  const std::optional<std::string> text = DecodeText(bytes);
  if (!text) return Invalid("%s is damaged UTF-16", source);
  if (absl::StripAsciiWhitespace(*text).empty()) return Invalid("%s is blank", source);
  Tokens tokens;
  int number = 0;
  for (absl::string_view line :
       absl::StrSplit(absl::StrReplaceAll(*text, {{"\r\n", "\n"}, {"\r", "\n"}}), '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    if (line.size() > kMaxTokenBytes || !std::ranges::all_of(line, absl::ascii_isgraph)) {
      return Invalid(
          "line %d of %s is not a token: up to %d printable ASCII characters, no spaces. A comment "
          "needs a line of its own",
          number, source, kMaxTokenBytes);
    }
    if (line.size() < min_bytes) {
      return Invalid(
          "line %d of %s is short enough to guess: a token needs at least %d characters, and "
          "`openssl rand -hex 32` makes a good one",
          number, source, min_bytes);
    }
    tokens.emplace_back(line);
  }
  return tokens;
}

absl::Status WatchTokens(const std::string& role, const std::string& text, const std::string& file,
                         size_t min_bytes, Watched<Tokens>& watched) {
  if (text.empty() && file.empty()) return absl::OkStatus();
  const SecretFiles::Source source{role + " file", file, /*holds_plain_words=*/true};
  return watched.Open({source}, [role, text, min_bytes](const SecretFiles& files) {
    return files.is_given(0) ? ParseTokens(files.Describe(0), files.text(0), min_bytes)
                             : ParseTokens(role, text, min_bytes);
  });
}

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

absl::StatusOr<bool> FlagFromEnvironment(const char* name, bool if_unset) {
  const std::string word = absl::AsciiStrToLower(absl::StripAsciiWhitespace(FromEnvironment(name)));
  if (word.empty()) return if_unset;
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  return Invalid("%s must be 1 or 0, but is %s", name, Quote(word));
}

std::string Credentials::Given::Folder() const {
  return folder.value_or(FromEnvironment("PARAMD_CREDENTIALS"));
}

absl::StatusOr<Credentials::Options> Credentials::Given::ForClient() const {
  PARAMD_RETURN_IF_ERROR(CheckIsFolder(Folder()));
  Options options;
  if (token || token_file) {
    options.token = token.value_or("");
    options.token_file = token_file.value_or("");
  } else {
    if (folder.value_or("").empty()) options.token = FromEnvironment("PARAMD_TOKEN");
    options.token_file = ChooseSetting(*this, std::nullopt, "PARAMD_TOKEN_FILE",
                                       options.token.empty() ? kTokenFileName : nullptr);
  }
  options.tls_ca = ChooseSetting(*this, tls_ca, "PARAMD_TLS_CA", kCaFileName);
  options.tls_cert = ChooseSetting(*this, tls_cert, "PARAMD_TLS_CERT");
  options.tls_key = ChooseSetting(*this, tls_key, "PARAMD_TLS_KEY");
  options.tls_server_name = ChooseSetting(*this, tls_server_name, "PARAMD_TLS_SERVER_NAME");
  PARAMD_ASSIGN_OR_RETURN(options.insecure,
                          insecure ? *insecure : FlagFromEnvironment("PARAMD_INSECURE"));
  return options;
}

absl::StatusOr<Credentials::Options> Credentials::Given::ForShard() const {
  PARAMD_ASSIGN_OR_RETURN(Options options, ForClient());
  options.tls_cert = ChooseSetting(*this, tls_cert, "PARAMD_TLS_CERT", kCertificateFileName);
  options.tls_key = ChooseSetting(*this, tls_key, "PARAMD_TLS_KEY", kKeyFileName);
  options.min_token_bytes = kMinAcceptedTokenBytes;
  return options;
}

absl::StatusOr<std::shared_ptr<Credentials>> Credentials::OpenForClient(const Given& given) {
  PARAMD_ASSIGN_OR_RETURN(const Options options, given.ForClient());
  return Open(options);
}

absl::StatusOr<std::shared_ptr<Credentials>> Credentials::Open(const Options& options) {
  auto made = std::make_shared<Credentials>();
  const bool uses_tls = !options.tls_ca.empty() || !options.tls_cert.empty() ||
                        !options.tls_key.empty() || !options.tls_server_name.empty();
  if (uses_tls) {
    PARAMD_RETURN_IF_ERROR(WatchTls(options.tls_ca.empty() ? kSystemRoots : options.tls_ca,
                                    options.tls_cert, options.tls_key, made->tls_));
  }
  PARAMD_RETURN_IF_ERROR(WatchTokens("the token", options.token, options.token_file,
                                     options.min_token_bytes, made->tokens_));
  const std::shared_ptr<const Tokens> tokens = made->tokens();
  if (tokens != nullptr && tokens->empty()) {
    return Invalid("%s holds no token, only comments: lines that begin with '#'",
                   options.token_file.empty() ? "the token's text" : QuotePath(options.token_file));
  }
  made->server_name_ = options.tls_server_name;
  made->is_for_loopback_only_ = tokens != nullptr && !uses_tls && !options.insecure;
  made->has_files_ = uses_tls || !options.token_file.empty();
  return made;
}

absl::Status Credentials::CheckMayDial(const std::string& address) const {
  if (!is_for_loopback_only_) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  // Linux connects a wildcard to loopback.
  if (parsed.IsLoopback() || parsed.IsWildcard()) return absl::OkStatus();
  return absl::UnauthenticatedError(absl::StrFormat(
      "the token would travel to %s unencrypted. Use TLS, with a folder from `paramd credentials` "
      "in PARAMD_CREDENTIALS or a CA in PARAMD_TLS_CA; or, if the network is private, allow it "
      "with --insecure or PARAMD_INSECURE=1",
      address));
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
