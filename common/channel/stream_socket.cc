#include "common/channel/stream_socket.h"

#include <algorithm>
#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "openssl/err.h"
#include "openssl/ssl.h"

namespace paramd {
namespace {

// A connection keeps buffers of this size for each direction.
constexpr size_t kTlsBatchBytes = size_t{64} << 10;

absl::Status TlsError() {
  // The queue belongs to the thread, on which gRPC may look at it next.
  const absl::Cleanup forget_errors = ERR_clear_error;
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return absl::UnavailableError(absl::StrCat("TLS: ", reason != nullptr ? reason : "closed"));
}

}  // namespace

StreamSocket::Watched StreamSocket::Watch(bool to_receive, bool to_send) {
  if (!stripes_) return {fd(), to_receive, to_send};
  return {stripes_->Watch(to_receive, to_send), true, false};
}

absl::Status StreamSocket::StartTls(const TlsMaterial& tls) {
  ssl_.reset(SSL_new(tls.context.get()), SSL_free);
  if (ssl_ == nullptr) return TlsError();
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  const bool has_both = SSL_get_rbio(ssl_.get()) != nullptr && SSL_get_wbio(ssl_.get()) != nullptr;
  return has_both ? absl::OkStatus() : TlsError();
}

absl::Status StreamSocket::ConnectTls(const TlsMaterial& tls, const std::string& server_name) {
  PARAMD_RETURN_IF_ERROR(StartTls(tls));
  if (!ExpectServerName(ssl_.get(), server_name)) return TlsError();
  SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
  SSL_set_connect_state(ssl_.get());
  return absl::OkStatus();
}

absl::Status StreamSocket::AcceptTls(const TlsMaterial& tls, bool asks_for_certificate) {
  PARAMD_RETURN_IF_ERROR(StartTls(tls));
  if (asks_for_certificate) SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
  SSL_set_accept_state(ssl_.get());
  return absl::OkStatus();
}

absl::StatusOr<bool> StreamSocket::Handshake() {
  while (true) {
    ERR_clear_error();
    const int result = SSL_do_handshake(ssl_.get());
    TakeTlsOutput();
    PARAMD_RETURN_IF_ERROR(Flush().status());
    if (result == 1) return true;
    PARAMD_ASSIGN_OR_RETURN(const bool has_more, FeedTls(result));
    if (!has_more) return false;
  }
}

bool StreamSocket::has_certificate() const {
  if (ssl_ == nullptr) return false;
  const std::unique_ptr<X509, decltype(&X509_free)> shown(SSL_get_peer_certificate(ssl_.get()),
                                                          X509_free);
  return shown != nullptr && SSL_get_verify_result(ssl_.get()) == X509_V_OK;
}

absl::StatusOr<size_t> StreamSocket::ReceiveRaw(std::span<char> to) {
  return stripes_ ? stripes_->Receive(to) : ReceiveFrom(fd(), to);
}

absl::StatusOr<size_t> StreamSocket::SendRaw(std::span<const iovec> runs) {
  return stripes_ ? stripes_->Send(runs) : SendTo(fd(), runs);
}

absl::StatusOr<bool> StreamSocket::FeedTls(int result) {
  if (SSL_get_error(ssl_.get(), result) != SSL_ERROR_WANT_READ) return TlsError();
  std::array<char, kTlsBatchBytes> batch;
  PARAMD_ASSIGN_OR_RETURN(const size_t got, ReceiveRaw(batch));
  if (got == 0) return false;
  if (BIO_write(SSL_get_rbio(ssl_.get()), batch.data(), static_cast<int>(got)) <= 0) {
    return TlsError();
  }
  return true;
}

void StreamSocket::TakeTlsOutput() {
  BIO* output = SSL_get_wbio(ssl_.get());
  char* bytes = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(output, &bytes));
  if (size == 0) return;
  unsent_.append(bytes, size);
  BIO_reset(output);
}

absl::StatusOr<size_t> StreamSocket::Receive(std::span<char> to) {
  if (ssl_ == nullptr) return ReceiveRaw(to);
  while (true) {
    ERR_clear_error();
    size_t got = 0;
    if (SSL_read_ex(ssl_.get(), to.data(), to.size(), &got) == 1) return got;
    PARAMD_ASSIGN_OR_RETURN(const bool has_more, FeedTls(0));
    if (!has_more) return 0;
  }
}

absl::StatusOr<size_t> StreamSocket::Send(std::span<const iovec> runs) {
  if (ssl_ == nullptr) return SendRaw(runs);
  PARAMD_ASSIGN_OR_RETURN(const bool is_free, Flush());
  if (!is_free) return 0;
  size_t taken = 0;
  for (const iovec& run : runs) {
    const size_t size = std::min(run.iov_len, kTlsBatchBytes - taken);
    if (size == 0) break;
    if (SSL_write(ssl_.get(), run.iov_base, static_cast<int>(size)) <= 0) return TlsError();
    taken += size;
  }
  TakeTlsOutput();
  PARAMD_RETURN_IF_ERROR(Flush().status());
  return taken;
}

absl::StatusOr<bool> StreamSocket::Flush() {
  while (!unsent_.empty()) {
    const iovec run{unsent_.data(), unsent_.size()};
    PARAMD_ASSIGN_OR_RETURN(const size_t sent, SendRaw({&run, 1}));
    if (sent == 0) return false;
    unsent_.erase(0, sent);
  }
  return true;
}

}  // namespace paramd
