#include <iostream>

#include "absl/strings/str_join.h"
#include "server/access/credentials_folder.h"
#include "server/cli/commands.h"

namespace paramd::cli {

absl::Status WriteCredentials(const CredentialsFlags& flags) {
  if (flags.folder.empty()) return Invalid("the folder's name is empty");
  const absl::StatusOr<server::HostNames> hosts = server::ParseHostNames(flags.hosts);
  if (!hosts.ok()) return Within("--hosts", hosts.status());
  const Path folder = flags.folder;
  PARAMD_ASSIGN_OR_RETURN(const server::CredentialsReport report,
                          server::CompleteCredentials(folder, *hosts));
  std::cout << absl::StrFormat(
      "%s.\n"
      "The certificate is valid until %s for %s.\n"
      "  Shards:    --credentials %s (they do not need ca.key)\n"
      "  Workers:   PARAMD_CREDENTIALS=%s\n"
      "  Read-only: PARAMD_CREDENTIALS=%s\n",
      report.written.empty() ? "Nothing needed to change"
                             : "Wrote " + absl::StrJoin(report.written, ", "),
      absl::FormatTime("%Y-%m-%d", report.certificate.expiry, absl::UTCTimeZone()),
      absl::StrJoin(report.certificate.hosts, ", "), QuotePath(folder),
      QuotePath(folder / server::kWorkerFolderName),
      QuotePath(folder / server::kObserverFolderName));
  return absl::OkStatus();
}

}  // namespace paramd::cli
