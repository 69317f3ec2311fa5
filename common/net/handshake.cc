#include "common/net/handshake.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "openssl/err.h"
#include "openssl/ssl.h"
#include "openssl/x509v3.h"

namespace paramd {
namespace {

using std::string_view_literals::operator""sv;

constexpr absl::Duration kDiagnosisTimeout = absl::Seconds(1);
// HTTP/2's preface and an empty SETTINGS frame. A server's first frame is SETTINGS too.
constexpr std::string_view kPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"sv;
constexpr std::string_view kProtocols = "\2h2";

bool IsSettingsFrame(std::string_view bytes) {
  return bytes.size() >= 4 && bytes[0] == 0 && bytes[3] == 4;
}

// A TCP connection on which each step times out.
class Socket {
 public:
  Socket(const Address& address, absl::Duration timeout) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    if (const int error = getaddrinfo(address.BareHost().c_str(),
                                      absl::StrCat(address.port).c_str(), &hints, &found)) {
      failure_ = gai_strerror(error);
      return;
    }
    const timeval limit = absl::ToTimeval(timeout);
    for (const addrinfo* one = found; one != nullptr && fd_ < 0; one = one->ai_next) {
      fd_ = socket(one->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
      setsockopt(fd_, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
      setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
      if (connect(fd_, one->ai_addr, one->ai_addrlen) == 0) break;
      failure_ = std::generic_category().message(errno == EINPROGRESS ? ETIMEDOUT : errno);
      close(std::exchange(fd_, -1));
    }
    freeaddrinfo(found);
  }
  ~Socket() { close(fd_); }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;

  bool is_open() const { return fd_ >= 0; }
  const std::string& failure() const { return failure_; }
  bool timed_out() const { return timed_out_; }

  void Send(std::string_view bytes) const { send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }
  // Empty at the end.
  std::string Receive() {
    std::array<char, 4096> block{};
    const ssize_t got = recv(fd_, block.data(), block.size(), 0);
    timed_out_ = got < 0 && (errno == EAGAIN || errno == EINTR);
    return {block.data(), got > 0 ? static_cast<size_t>(got) : 0};
  }
  bool AnswersInTheClear() {
    Send(kPreface);
    return IsSettingsFrame(Receive());
  }

 private:
  int fd_ = -1;
  std::string failure_;
  bool timed_out_ = false;
};

struct TlsOutcome {
  bool answered = false;
  bool asked_for_certificate = false;
  // One of X509_V_*.
  int verdict = X509_V_OK;
};

// Through memory, since OpenSSL's own writes to a socket can raise SIGPIPE.
TlsOutcome TryTls(Socket& connection, const TlsMaterial* material, const std::string& name) {
  const std::shared_ptr<SSL_CTX> context =
      material != nullptr ? material->context
                          : std::shared_ptr<SSL_CTX>(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  const std::unique_ptr<SSL, decltype(&SSL_free)> owner(SSL_new(context.get()), SSL_free);
  SSL* ssl = owner.get();
  TlsOutcome outcome;
  if (ssl == nullptr) return outcome;
  SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_set_alpn_protos(ssl, reinterpret_cast<const unsigned char*>(kProtocols.data()),
                      kProtocols.size());
  ExpectServerName(ssl, name);
  const auto note_request = [](SSL* /*ssl*/, void* asked) {
    *static_cast<bool*>(asked) = true;
    return 1;
  };
  SSL_set_cert_cb(ssl, note_request, &outcome.asked_for_certificate);

  std::array<char, 4096> block{};
  const auto complete = [&](const auto& step) {
    while (true) {
      ERR_clear_error();
      const int result = step();
      if (result > 0 || SSL_get_error(ssl, result) != SSL_ERROR_WANT_READ) return result > 0;
      for (int size = 0; (size = BIO_read(SSL_get_wbio(ssl), block.data(), block.size())) > 0;) {
        connection.Send({block.data(), static_cast<size_t>(size)});
      }
      const std::string bytes = connection.Receive();
      if (bytes.empty()) return false;
      BIO_write(SSL_get_rbio(ssl), bytes.data(), static_cast<int>(bytes.size()));
    }
  };
  std::array<char, 4> frame{};
  outcome.answered = complete([&] { return SSL_connect(ssl); }) &&
                     complete([&] { return SSL_write(ssl, kPreface.data(), kPreface.size()); }) &&
                     complete([&] { return SSL_read(ssl, frame.data(), frame.size()); }) &&
                     IsSettingsFrame({frame.data(), frame.size()});
  outcome.verdict = static_cast<int>(SSL_get_verify_result(ssl));
  ERR_clear_error();
  return outcome;
}

absl::Status ExplainVerdict(int verdict, const std::string& name) {
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return absl::UnauthenticatedError(
        absl::StrCat("the server's certificate is not for ", Quote(name),
                     "; dial a name that it has, give one in PARAMD_TLS_SERVER_NAME, or add this "
                     "one with `paramd credentials DIR --hosts`"));
  }
  const bool is_time =
      verdict == X509_V_ERR_CERT_HAS_EXPIRED || verdict == X509_V_ERR_CERT_NOT_YET_VALID;
  return absl::UnauthenticatedError(absl::StrCat(
      "the server's certificate is not trusted: ", X509_verify_cert_error_string(verdict),
      is_time ? "" : "; PARAMD_CREDENTIALS or PARAMD_TLS_CA must hold the CA that signed it"));
}

}  // namespace

absl::Status DiagnoseHandshake(const Address& address, const Credentials& credentials) {
  Socket connection(address, kDiagnosisTimeout);
  if (!connection.is_open()) return absl::OkStatus();
  const std::shared_ptr<const TlsMaterial> tls = credentials.tls();
  const std::string name = credentials.ServerNameFor(address);
  if (tls == nullptr) {
    if (connection.AnswersInTheClear() || connection.timed_out()) return absl::OkStatus();
    Socket second(address, kDiagnosisTimeout);
    if (!TryTls(second, nullptr, name).answered) return absl::OkStatus();
    return absl::UnauthenticatedError(
        "the server speaks TLS; set PARAMD_CREDENTIALS to its `worker` folder, or PARAMD_TLS_CA to "
        "the file of its CA or to 'system'");
  }

  const TlsOutcome outcome = TryTls(connection, tls.get(), name);
  if (outcome.verdict != X509_V_OK) return ExplainVerdict(outcome.verdict, name);
  if (outcome.answered || connection.timed_out()) return absl::OkStatus();
  if (outcome.asked_for_certificate && !tls->certificate.empty()) {
    return absl::UnauthenticatedError(
        "the server refused the client certificate; it must be signed by the server's "
        "--tls-client-ca, allow client authentication, and not have expired");
  }
  if (!Socket(address, kDiagnosisTimeout).AnswersInTheClear()) return absl::OkStatus();
  return absl::UnauthenticatedError(
      "the server does not speak TLS; start it with --credentials, or connect without "
      "PARAMD_CREDENTIALS and PARAMD_TLS_*");
}

absl::Status CheckAnswers(const Address& address, absl::Duration timeout) {
  Socket connection(address, timeout);
  if (!connection.is_open()) return absl::UnavailableError(connection.failure());
  if (connection.AnswersInTheClear()) return absl::OkStatus();
  if (connection.timed_out()) {
    return absl::DeadlineExceededError("no answer within " + absl::FormatDuration(timeout));
  }
  Socket second(address, timeout);
  if (TryTls(second, nullptr, address.BareHost()).answered) return absl::OkStatus();
  return absl::UnavailableError("what listens there does not answer as gRPC does");
}

}  // namespace paramd
