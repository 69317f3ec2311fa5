// Built on gRPC's C interface. The C++ one can reload only by reading the files itself, and would
// take up a certificate whose key has not been replaced yet.

#include "server/rpc/listener_credentials.h"

#include <string>
#include <type_traits>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "grpc/grpc.h"
#include "grpc/grpc_security.h"
#if __has_include("grpc/credentials.h")
#include "grpc/credentials.h"
#endif

namespace paramd::server {
namespace {

// Tells gRPC, before each handshake, whether the certificates have changed. Thread-safe.
class CertificateFetcher {
 public:
  explicit CertificateFetcher(const Access& access) : access_(access) {}

  grpc_server_credentials* MakeCredentials() {
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            access_.wants_certificates() ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                                         : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
            Fetch, this));
  }

 private:
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* fetcher, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<CertificateFetcher*>(fetcher);
    const absl::MutexLock lock(&self.mu_);
    const std::shared_ptr<const TlsMaterial> tls = self.access_.tls();
    if (std::exchange(self.given_, tls) == tls) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair{tls->key.c_str(), tls->certificate.c_str()};
    // gRPC insists on roots, also where it asks clients for no certificate.
    const std::string& roots = tls->ca.empty() ? tls->certificate : tls->ca;
    *config = grpc_ssl_server_certificate_config_create(roots.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Access& access_;
  absl::Mutex mu_;
  std::shared_ptr<const TlsMaterial> given_ ABSL_GUARDED_BY(mu_);
};

// Older gRPC has an abstract base. In newer gRPC the base takes over the C object.
template <class Base>
class FetchingCredentials final : public Base {
 public:
  static constexpr bool kOwns = std::is_abstract_v<Base>;

  FetchingCredentials(std::unique_ptr<CertificateFetcher> fetcher,
                      grpc_server_credentials* inner) requires kOwns : fetcher_(std::move(fetcher)),
                                                                       inner_(inner) {}
  FetchingCredentials(std::unique_ptr<CertificateFetcher> fetcher,
                      grpc_server_credentials* inner) requires(!kOwns)
      : Base(inner), fetcher_(std::move(fetcher)), inner_(inner) {}
  ~FetchingCredentials() override {
    if (kOwns) grpc_server_credentials_release(inner_);
  }

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*unused*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), inner_);
  }

  const std::unique_ptr<CertificateFetcher> fetcher_;
  grpc_server_credentials* const inner_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const Access& access) {
  if (access.tls() == nullptr) return grpc::InsecureServerCredentials();
  auto fetcher = std::make_unique<CertificateFetcher>(access);
  grpc_server_credentials* inner = fetcher->MakeCredentials();
  return std::make_shared<FetchingCredentials<grpc::ServerCredentials>>(std::move(fetcher), inner);
}

}  // namespace paramd::server
