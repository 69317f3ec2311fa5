#include "common/net/tls.h"

#include <cstdlib>
#include <ctime>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/base/file.h"
#include "openssl/err.h"
#include "openssl/pem.h"
#include "openssl/ssl.h"

namespace paramd {
namespace {

enum TlsFile { kCaFile, kCertificateFile, kKeyFile };

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

std::unique_ptr<BIO, decltype(&BIO_free)> Reading(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Otherwise OpenSSL would ask at the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

std::string LastTlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return reason != nullptr ? reason : "OpenSSL refuses it";
}

absl::StatusOr<std::vector<Certificate>> ReadCertificates(const SecretFiles& files, TlsFile which) {
  std::vector<Certificate> certificates;
  const auto input = Reading(files.text(which));
  while (X509* one = PEM_read_bio_X509(input.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(one, X509_free);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return Invalid("%s is damaged: %s", files.Describe(which), LastTlsError());
  }
  if (certificates.empty()) return Invalid("%s holds no PEM certificate", files.Describe(which));
  return certificates;
}

absl::Status UseIdentity(const SecretFiles& files, TlsMaterial& material) {
  SSL_CTX* context = material.context.get();
  PARAMD_ASSIGN_OR_RETURN(const auto chain, ReadCertificates(files, kCertificateFile));
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(Reading(material.key).get(), nullptr, NoPassphrase, nullptr),
      EVP_PKEY_free);
  if (key == nullptr) {
    return Invalid("%s holds no PEM key, or one with a passphrase", files.Describe(kKeyFile));
  }
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return Invalid("%s does not belong to %s", files.Describe(kKeyFile),
                   files.Describe(kCertificateFile));
  }
  bool usable = SSL_CTX_use_certificate(context, chain[0].get()) == 1 &&
                SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (size_t i = 1; i < chain.size(); ++i) {
    usable = usable && SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1;
  }
  if (!usable) {
    return Invalid("cannot use %s: %s", files.Describe(kCertificateFile), LastTlsError());
  }
  if (std::tm end{}; ASN1_TIME_to_tm(X509_get0_notAfter(chain[0].get()), &end) == 1) {
    material.expiry = absl::FromTM(end, absl::UTCTimeZone());
  }
  return absl::OkStatus();
}

absl::StatusOr<TlsMaterial> ParseTls(const SecretFiles& files) {
  // The queue belongs to the thread, on which gRPC may look at it next.
  const absl::Cleanup forget_errors = ERR_clear_error;
  TlsMaterial material{files.text(kCaFile), files.text(kCertificateFile), files.text(kKeyFile)};
  material.context.reset(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = material.context.get();
  if (context == nullptr) return absl::InternalError(LastTlsError());
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  // Without resumed sessions, each connection's certificate is checked afresh.
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context, 0);
  if (files.is_given(kCaFile)) {
    PARAMD_ASSIGN_OR_RETURN(const auto roots, ReadCertificates(files, kCaFile));
    for (const Certificate& root : roots) {
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context), root.get());
      SSL_CTX_add_client_CA(context, root.get());
    }
  }
  if (files.is_given(kCertificateFile)) PARAMD_RETURN_IF_ERROR(UseIdentity(files, material));
  return material;
}

absl::StatusOr<std::string> FindSystemRoots() {
  if (const char* chosen = std::getenv("SSL_CERT_FILE"); chosen != nullptr && *chosen != '\0') {
    return chosen;
  }
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (Exists(path)) return path;
  }
  return Invalid("this system has no root certificates; install them, or set SSL_CERT_FILE");
}

}  // namespace

bool ExpectServerName(SSL* ssl, const std::string& name) {
  if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), name.c_str()) == 1) return true;
  return SSL_set1_host(ssl, name.c_str()) == 1 && SSL_set_tlsext_host_name(ssl, name.c_str()) == 1;
}

absl::Status WatchTls(const std::string& ca, const std::string& certificate, const std::string& key,
                      Watched<TlsMaterial>& watched) {
  if (certificate.empty() != key.empty()) {
    return Invalid("a TLS certificate and its key go together, but only the %s was given",
                   key.empty() ? "certificate" : "key");
  }
  std::string roots = ca;
  if (ca == kSystemRoots) {
    PARAMD_ASSIGN_OR_RETURN(roots, FindSystemRoots());
  }
  return watched.Open({{"the CA file", roots}, {"the certificate", certificate}, {"the key", key}},
                      ParseTls);
}

}  // namespace paramd
