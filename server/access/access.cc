#include "server/access/access.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "openssl/crypto.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr int64_t kRefusalLogSeconds = 10;

// The time depends on how many tokens there are and on the length of `offered`, and on nothing
// that is secret.
bool IsAmong(absl::string_view offered, const Tokens* tokens) {
  if (tokens == nullptr || offered.size() > kMaxTokenBytes) return false;
  std::array<char, kMaxTokenBytes> stretched;
  unsigned matches = 0;
  for (const std::string& token : *tokens) {
    for (size_t i = 0; i < offered.size(); ++i) stretched[i] = token[std::min(i, token.size())];
    matches |= static_cast<unsigned>(
                   CRYPTO_memcmp(stretched.data(), offered.data(), offered.size()) == 0) &
               static_cast<unsigned>(token.size() == offered.size());
  }
  return matches != 0;
}

absl::Status CheckAccessOptions(const Access::Options& options) {
  const Credentials::Options& own = options.own;
  if (own.tls_cert.empty() != own.tls_key.empty())
    return Invalid("--tls-cert and --tls-key go together");
  for (const auto& [flag, value] : {std::pair("--tls-ca", &own.tls_ca),
                                    {"--tls-client-ca", &options.tls_client_ca},
                                    {"--tls-server-name", &own.tls_server_name}}) {
    if (!value->empty() && own.tls_cert.empty())
      return Invalid("%s needs --tls-cert and --tls-key", flag);
  }
  if (options.has_peers && !own.tls_cert.empty() && own.tls_ca.empty()) {
    return Invalid(
        "with TLS and several shards, --tls-ca must name the CA of their certificates, or be "
        "'system'");
  }
  if (options.tls_client_ca == kSystemRoots) {
    return Invalid("--tls-client-ca must be a file: the system's roots vouch for anyone");
  }
  if ((!options.read_token.empty() || !options.read_token_file.empty()) && own.token.empty() &&
      own.token_file.empty()) {
    return Invalid(
        "a read-only token needs a read-write one beside it: --token-file or PARAMD_TOKEN");
  }
  return absl::OkStatus();
}

void AnnounceTokens(const char* kind, const std::shared_ptr<const Tokens>& tokens,
                    std::shared_ptr<const Tokens>& announced) {
  if (std::exchange(announced, tokens) == tokens) return;
  spdlog::info("accepts {}", Count(std::ssize(*tokens), kind));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Access>> Access::Open(const Options& options) {
  PARAMD_RETURN_IF_ERROR(CheckAccessOptions(options));
  auto access = std::make_unique<Access>();
  Credentials::Options own = options.own;
  if (!own.tls_cert.empty()) {
    PARAMD_RETURN_IF_ERROR(
        WatchTls(options.tls_client_ca, own.tls_cert, own.tls_key, access->tls_));
  }
  // A lone shard calls nobody.
  if (!options.has_peers) own.tls_ca = own.tls_cert = own.tls_key = own.tls_server_name = "";
  PARAMD_ASSIGN_OR_RETURN(access->credentials_, Credentials::Open(own));
  PARAMD_RETURN_IF_ERROR(WatchTokens("the read-only token", options.read_token,
                                     options.read_token_file, own.min_token_bytes,
                                     access->read_tokens_));
  PARAMD_RETURN_IF_ERROR(access->AcceptTokens());
  access->wants_tokens_ = access->accepted().read_write != nullptr;
  access->wants_certificates_ = !options.tls_client_ca.empty();
  access->is_insecure_ = own.insecure;
  // Every other file needs a certificate beside it.
  access->has_files_ =
      !options.own.tls_cert.empty() || !own.token_file.empty() || !options.read_token_file.empty();
  if (!access->authenticates() && !own.insecure) {
    if (auto owners = SocketOwners::Open(); owners.ok()) {
      access->owners_ = *std::move(owners);
    } else {
      spdlog::warn(
          "this kernel does not tell who is connecting (sock_diag: {}), so every user of the "
          "machine can use the shard; --credentials or a token keeps them out",
          std::string(owners.status().message()));
    }
  }
  access->Announce();
  return access;
}

absl::Status Access::AcceptTokens() {
  Accepted next{credentials_->tokens(), read_tokens_.get()};
  const auto may_write = [&](const auto& token) { return IsAmong(token, next.read_write.get()); };
  if (next.read_only != nullptr && std::ranges::any_of(*next.read_only, may_write)) {
    return Invalid("a read-only token is also a read-write one, so its holders could write");
  }
  const absl::MutexLock lock(&accepted_mu_);
  accepted_ = std::move(next);
  return absl::OkStatus();
}

Access::Accepted Access::accepted() const {
  const absl::MutexLock lock(&accepted_mu_);
  return accepted_;
}

absl::Status Access::CheckUser(const Caller& caller) const {
  constexpr char kRule[] =
      "without credentials a shard serves only the user who started it, and root; for others, "
      "start it with --credentials, a token or --insecure";
  // Not remembered, since a port that one user has closed may be another's a moment later.
  const std::optional<uid_t> user = owners_->Find(caller.peer, caller.listen);
  if (!user) return absl::UnavailableError(absl::StrCat("the caller's user is unknown: ", kRule));
  if (*user == 0 || *user == geteuid()) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("the caller is user ", *user, ": ", kRule));
}

absl::Status Access::Check(const Caller& caller, Right needed) const {
  if (owners_ != nullptr) return CheckUser(caller);
  if (wants_certificates_ && !caller.has_certificate) {
    return absl::UnauthenticatedError(
        "a client certificate is needed; clients take one from PARAMD_TLS_CERT and PARAMD_TLS_KEY");
  }
  if (!wants_tokens_) return absl::OkStatus();
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view header = AsAbsl(caller.authorization);
  if (!absl::StartsWithIgnoreCase(header, kScheme)) {
    return absl::UnauthenticatedError(
        "a token is needed, as 'Authorization: Bearer TOKEN'; clients take one from "
        "PARAMD_CREDENTIALS, PARAMD_TOKEN or PARAMD_TOKEN_FILE");
  }
  const absl::string_view offered = absl::StripAsciiWhitespace(header.substr(kScheme.size()));
  const Accepted tokens = accepted();
  if (IsAmong(offered, tokens.read_write.get())) return absl::OkStatus();
  if (!IsAmong(offered, tokens.read_only.get())) {
    return absl::UnauthenticatedError("the token is not one that this shard accepts");
  }
  if (needed == Right::kRead) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "the token is read-only: it can open a job with the role 'observer', and change nothing");
}

void Access::NoteRefusal(const std::string& peer, const absl::Status& status) {
  if (absl::IsUnavailable(status)) return;
  const int64_t count = ++refusals_;
  const int64_t period = absl::ToUnixSeconds(absl::Now()) / kRefusalLogSeconds;
  if (refusal_logged_period_.exchange(period) == period) return;
  spdlog::warn("denied a request from {} ({} so far): {}", peer, count,
               std::string(status.message()));
}

void Access::Reload() {
  absl::Status fault = credentials_->Refresh();
  fault.Update(read_tokens_.Refresh());
  fault.Update(AcceptTokens());
  fault.Update(tls_.Refresh());
  is_current_ = fault.ok();
  if (std::exchange(logged_fault_, fault) != fault && !fault.ok()) {
    spdlog::error("{}; what was read before stays in use", std::string(fault.message()));
  }
  Announce();
}

void Access::Announce() {
  const Accepted tokens = accepted();
  AnnounceTokens("read-write token", tokens.read_write, announced_.read_write);
  AnnounceTokens("read-only token", tokens.read_only, announced_.read_only);
  const std::shared_ptr<const TlsMaterial> tls = tls_.get();
  if (std::exchange(announced_tls_, tls) == tls) return;
  spdlog::log(tls->expiry < absl::Now() ? spdlog::level::err : spdlog::level::info,
              "serves {} with a certificate that is valid until {}",
              wants_certificates_ ? "mutual TLS" : "TLS",
              absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", tls->expiry, absl::UTCTimeZone()));
}

}  // namespace paramd::server
