#include "server/cli/follow.h"

#include "absl/strings/str_split.h"
#include "server/cli/exposure.h"
#include "server/config/names.h"

namespace paramd::cli {
namespace {

// Every field is set, so that none comes from the variables that are meant for the follower's own
// port.
absl::StatusOr<ClientCredentials> CredentialsForTrainers(const ServeFlags& flags) {
  PARAMD_ASSIGN_OR_RETURN(Credentials::Options chosen, flags.credentials.ForShard());
  if (const std::optional<std::string>& folder = flags.follow_credentials) {
    const auto file = [&](const char* name) {
      return !folder->empty() && Exists(Path(*folder) / name) ? (Path(*folder) / name).string()
                                                              : "";
    };
    chosen = {.token_file = file(kReadTokenFileName),
              .tls_ca = file(kCaFileName),
              .tls_cert = file(kCertificateFileName),
              .tls_key = file(kKeyFileName),
              .insecure = chosen.insecure};
    if (chosen.token_file.empty()) chosen.token_file = file(kTokenFileName);
    if (!folder->empty() && chosen.token_file.empty() && chosen.tls_ca.empty()) {
      return Invalid("--follow-credentials: %s has neither '%s' nor '%s'", QuotePath(*folder),
                     kTokenFileName, kCaFileName);
    }
  } else {
    server::Access::Options own;
    ChooseReadTokens(flags, own);
    if (!own.read_token.empty() || !own.read_token_file.empty()) {
      chosen.token = own.read_token;
      chosen.token_file = own.read_token_file;
    }
  }
  PARAMD_RETURN_IF_ERROR(Within("--follow", Credentials::Open(chosen).status()));
  return ClientCredentials{chosen.token,
                           chosen.token_file,
                           chosen.tls_ca,
                           chosen.tls_cert,
                           chosen.tls_key,
                           chosen.tls_server_name,
                           "",
                           chosen.insecure};
}

}  // namespace

absl::StatusOr<Following> ReadFollowing(const ServeFlags& flags) {
  Following following;
  if (!flags.follow) {
    if (flags.follow_jobs.empty() && !flags.follow_credentials) return following;
    return Invalid("--follow-jobs and --follow-credentials need --follow");
  }
  PARAMD_RETURN_IF_ERROR(Within("--follow", ParseAddressList(*flags.follow).status()));
  if (flags.device != "cpu") {
    return Invalid("a follower computes nothing, and keeps its weights on the host: --device cpu");
  }
  for (const absl::string_view name : absl::StrSplit(flags.follow_jobs, ',', absl::SkipEmpty())) {
    const std::string& job = *following.jobs.emplace(name).first;
    PARAMD_RETURN_IF_ERROR(Within("--follow-jobs", server::CheckJobName(job)));
  }
  PARAMD_ASSIGN_OR_RETURN(ClientCredentials credentials, CredentialsForTrainers(flags));
  following.trainers = std::make_unique<server::Trainers>(*flags.follow, std::move(credentials));
  return following;
}

}  // namespace paramd::cli
