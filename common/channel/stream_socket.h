#pragma once

#include <sys/uio.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/channel/stripes.h"
#include "common/channel/unique_fd.h"
#include "common/net/tls.h"

namespace paramd {

// A TCP connection, with TLS or without. No call waits: one that can do nothing returns 0 or false.
// Errors are UNAVAILABLE. Not thread-safe.
class StreamSocket {
 public:
  // What to poll.
  struct Watched {
    int fd;
    bool for_input;
    bool for_output;
  };

  // `fd` must not block.
  explicit StreamSocket(UniqueFd fd) : fd_(std::move(fd)) {}

  int fd() const { return fd_.get(); }
  Watched Watch(bool to_receive, bool to_send);

  // All further bytes travel there, under the same TLS. Nothing may be under way.
  void UseStripes(Stripes stripes) { stripes_ = std::move(stripes); }
  const std::optional<Stripes>& stripes() const { return stripes_; }

  // After either of these, call Handshake until it is true.
  absl::Status ConnectTls(const TlsMaterial& tls, const std::string& server_name);
  absl::Status AcceptTls(const TlsMaterial& tls, bool asks_for_certificate);
  absl::StatusOr<bool> Handshake();
  // Whether the other end has shown a certificate that the CA has signed.
  bool has_certificate() const;

  // The end of the stream is an error too.
  absl::StatusOr<size_t> Receive(std::span<char> to);
  // Returns how many bytes it has taken. With TLS some of them may be left to Flush.
  absl::StatusOr<size_t> Send(std::span<const iovec> runs);
  absl::StatusOr<bool> Flush();
  bool has_unsent() const { return !unsent_.empty(); }
  // Whether Receive may give bytes though the descriptor is not readable.
  bool may_hold_input() const { return ssl_ != nullptr; }

 private:
  absl::Status StartTls(const TlsMaterial& tls);
  absl::StatusOr<size_t> ReceiveRaw(std::span<char> to);
  absl::StatusOr<size_t> SendRaw(std::span<const iovec> runs);
  // For a call of OpenSSL's that gave `result`: hands it more input. False if there is none.
  absl::StatusOr<bool> FeedTls(int result);
  void TakeTlsOutput();

  UniqueFd fd_;
  std::optional<Stripes> stripes_;
  // It reads and writes memory, so that many records share one system call.
  std::shared_ptr<SSL> ssl_;
  std::string unsent_;
};

}  // namespace paramd
