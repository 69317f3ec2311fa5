#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "server/access/certificates.h"

namespace paramd::server {

// Folders within a credentials folder, for clients. They hold the CA's certificate and one token.
inline constexpr char kWorkerFolderName[] = "worker";
inline constexpr char kObserverFolderName[] = "observer";

struct CredentialsReport {
  // The files that are new or have changed, from the folder.
  std::vector<std::string> written;
  IssuedCertificate certificate;
};

// Adds to `folder` whatever it lacks of a CA, tokens, and a certificate for loopback and `hosts`.
// What callers have been given stays valid; where it could not, this fails before it writes.
// It changes the umask for a moment, so no other thread may be making files.
absl::StatusOr<CredentialsReport> CompleteCredentials(const Path& folder, const HostNames& hosts);

}  // namespace paramd::server
