#pragma once

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

// A private certificate authority. Keys and certificates come and go as PEM text.
namespace paramd::server {

// DNS names in lower case, and IP addresses as inet_ntop writes them.
using HostNames = std::set<std::string>;

// Reads a list with commas. A port after a host is dropped, so a list of peers will do.
absl::StatusOr<HostNames> ParseHostNames(const std::string& list);

absl::StatusOr<std::string> NewPrivateKey();
absl::StatusOr<std::string> NewAuthority(const std::string& key);
// For servers and clients. `authorities` may hold others beside that of `authority_key`.
absl::StatusOr<std::string> IssueCertificate(const std::string& key, const HostNames& hosts,
                                             const std::string& authorities,
                                             const std::string& authority_key);

struct IssuedCertificate {
  HostNames hosts;
  absl::Time expiry = absl::InfinitePast();
};

// Fails unless one of `authorities` has signed it for `key`.
absl::StatusOr<IssuedCertificate> InspectCertificate(const std::string& certificate,
                                                     const std::string& key,
                                                     const std::string& authorities);

}  // namespace paramd::server
