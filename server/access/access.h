#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/net/address.h"
#include "common/net/credentials.h"
#include "server/access/socket_owners.h"

namespace paramd::server {

enum class Right { kRead, kWrite };

// What came with a request.
struct Caller {
  // The two ends of its connection. `peer` may be empty if Access authenticates.
  std::string_view peer;
  const Address& listen;
  // The header's value, or empty.
  std::string_view authorization;
  // One that the handshake has verified.
  bool has_certificate = false;
};

// Who may use a shard, over gRPC and HTTP alike. With tokens and a client CA both, a caller needs
// both. With neither, it must be root or the shard's own user. Thread-safe.
class Access {
 public:
  // Each may be empty. A token's file wins over its text.
  struct Options {
    // Its certificate and token also prove this shard to the others.
    Credentials::Options own;
    std::string tls_client_ca;
    std::string read_token;
    std::string read_token_file;
    bool has_peers = false;
  };

  static absl::StatusOr<std::unique_ptr<Access>> Open(const Options& options);

  bool authenticates() const { return wants_tokens_ || wants_certificates_; }
  bool wants_certificates() const { return wants_certificates_; }
  // The operator has allowed strangers, or tokens without TLS, beyond loopback.
  bool is_insecure() const { return is_insecure_; }
  // For listeners, with the clients' CA. Null without TLS.
  std::shared_ptr<const TlsMaterial> tls() const { return tls_.get(); }
  // For calls to other shards.
  const std::shared_ptr<Credentials>& credentials() const { return credentials_; }

  // UNAUTHENTICATED or PERMISSION_DENIED, with what to do about it. UNAVAILABLE if it has gone.
  absl::Status Check(const Caller& caller, Right needed) const;
  // Counts a failed Check, and now and then logs one.
  void NoteRefusal(const std::string& peer, const absl::Status& status);
  int64_t refusals() const { return refusals_; }

  // Whether Reload has anything to look at.
  bool has_files() const { return has_files_; }
  // Takes up files that have changed, and logs that. Call it from one thread.
  void Reload();
  // False while a file is unusable, and what it held before is still in use.
  bool is_current() const { return is_current_; }

 private:
  struct Accepted {
    std::shared_ptr<const Tokens> read_write;
    std::shared_ptr<const Tokens> read_only;
  };

  absl::Status CheckUser(const Caller& caller) const;
  // Takes up both lists as they were last read, or neither.
  absl::Status AcceptTokens();
  Accepted accepted() const;
  // Logs what has changed since the last call.
  void Announce();

  std::shared_ptr<Credentials> credentials_;
  // Null unless callers are told apart by their user.
  std::unique_ptr<SocketOwners> owners_;
  Watched<Tokens> read_tokens_;
  Watched<TlsMaterial> tls_;
  mutable absl::Mutex accepted_mu_;
  Accepted accepted_ ABSL_GUARDED_BY(accepted_mu_);
  bool wants_tokens_ = false;
  bool wants_certificates_ = false;
  bool is_insecure_ = false;
  bool has_files_ = false;

  std::atomic<int64_t> refusals_ = 0;
  std::atomic<int64_t> refusal_logged_period_ = 0;
  std::atomic<bool> is_current_ = true;

  // Only Reload touches these.
  absl::Status logged_fault_;
  Accepted announced_;
  std::shared_ptr<const TlsMaterial> announced_tls_;
};

}  // namespace paramd::server
