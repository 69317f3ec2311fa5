#include "server/cli/exposure.h"

#include "absl/strings/str_join.h"
#include "server/access/credentials_folder.h"
#include "spdlog/spdlog.h"

namespace paramd::cli {
namespace {

constexpr char kTurnTlsOn[] =
    "`paramd credentials DIR --hosts NAMES` writes a certificate and tokens, and --credentials DIR "
    "uses them";

absl::Status CompleteOwnFolder(const ServeFlags& flags) {
  if (flags.hosts.empty()) return absl::OkStatus();
  const std::string folder = flags.credentials.Folder();
  if (folder.empty()) return Invalid("--hosts needs --credentials, the folder to write to");
  const absl::StatusOr<server::HostNames> hosts = server::ParseHostNames(flags.hosts);
  if (!hosts.ok()) return Within("--hosts", hosts.status());
  PARAMD_ASSIGN_OR_RETURN(const server::CredentialsReport report,
                          server::CompleteCredentials(folder, *hosts));
  if (!report.written.empty()) {
    spdlog::info("wrote {} in {}", absl::StrJoin(report.written, ", "), QuotePath(folder));
  }
  return absl::OkStatus();
}

// `exposed` says what a stranger could do there.
absl::Status CheckPort(const server::Access& access, const Address& address, const char* exposed) {
  if (address.ResolvesToLoopback()) return absl::OkStatus();
  if (!access.authenticates()) {
    if (!access.is_insecure()) {
      return Invalid(
          "without authentication, anyone who reaches %s could %s. %s. Or use TLS with "
          "--token-file or --tls-client-ca, listen on 127.0.0.1, or add --insecure if the network "
          "is private",
          address.ToString(), exposed, kTurnTlsOn);
    }
    spdlog::warn("--insecure: anyone who reaches {} can {}", address.ToString(), exposed);
  } else if (access.tls() == nullptr) {
    if (!access.is_insecure()) {
      return Invalid(
          "tokens would reach %s unencrypted. %s. Or give --tls-cert and --tls-key, listen on "
          "127.0.0.1, or add --insecure if the network is private",
          address.ToString(), kTurnTlsOn);
    }
    spdlog::warn("--insecure: tokens reach {} unencrypted", address.ToString());
  }
  return absl::OkStatus();
}

}  // namespace

void ChooseReadTokens(const ServeFlags& flags, server::Access::Options& options) {
  options.read_token_file = flags.read_token_file;
  if (!options.read_token_file.empty()) return;
  const Path folder = flags.credentials.Folder();
  const bool folder_has_them = !folder.empty() && Exists(folder / kReadTokenFileName);
  if (!folder_has_them || !flags.credentials.folder) {
    options.read_token = FromEnvironment("PARAMD_READ_TOKEN");
    options.read_token_file = FromEnvironment("PARAMD_READ_TOKEN_FILE");
  }
  if (folder_has_them && options.read_token.empty() && options.read_token_file.empty()) {
    options.read_token_file = folder / kReadTokenFileName;
  }
}

absl::StatusOr<std::unique_ptr<server::Access>> OpenAccess(const ServeFlags& flags,
                                                           const server::Server::Options& place,
                                                           const std::optional<Address>& http) {
  PARAMD_RETURN_IF_ERROR(CompleteOwnFolder(flags));
  const std::vector<std::string>& peers = place.fixed.peers;
  server::Access::Options options{.tls_client_ca = flags.tls_client_ca,
                                  .has_peers = peers.size() > 1 || flags.cluster.store};
  PARAMD_ASSIGN_OR_RETURN(options.own, flags.credentials.ForShard());
  ChooseReadTokens(flags, options);
  PARAMD_ASSIGN_OR_RETURN(std::unique_ptr<server::Access> access, server::Access::Open(options));

  PARAMD_RETURN_IF_ERROR(CheckPort(*access, place.listen, "read and change every job"));
  if (http) PARAMD_RETURN_IF_ERROR(CheckPort(*access, *http, "see every job's status"));
  for (int shard = 0; shard < std::ssize(peers); ++shard) {
    if (shard == flags.shard || flags.peers.empty()) continue;
    PARAMD_RETURN_IF_ERROR(Within("--peers", access->credentials()->CheckMayDial(peers[shard])));
  }
  if (flags.cluster.store) {
    PARAMD_RETURN_IF_ERROR(
        Within("--advertise", access->credentials()->CheckMayDial(place.node.advertised_address)));
  }
  return access;
}

}  // namespace paramd::cli
