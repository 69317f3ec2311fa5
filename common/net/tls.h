#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "common/net/watched.h"
#include "openssl/ossl_typ.h"

namespace paramd {

// Stands for the system's roots in place of a CA's file.
inline constexpr char kSystemRoots[] = "system";

// One end's certificates, checked. Any of the PEM texts may be empty.
struct TlsMaterial {
  std::string ca;
  std::string certificate;
  std::string key;
  // Of the certificate.
  absl::Time expiry = absl::InfiniteFuture();
  // The same for OpenSSL, which serves both ends. It asks for no verification yet.
  std::shared_ptr<SSL_CTX> context;
};

// Has a client's handshake check the certificate against a host name or an IP address.
bool ExpectServerName(SSL* ssl, const std::string& name);

// The arguments are paths, and may be empty.
absl::Status WatchTls(const std::string& ca, const std::string& certificate, const std::string& key,
                      Watched<TlsMaterial>& watched);

}  // namespace paramd
