#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/net/address.h"
#include "common/net/tls.h"
#include "common/net/watched.h"

namespace paramd {

// Fewer random characters than this could be guessed.
inline constexpr size_t kMinAcceptedTokenBytes = 16;
inline constexpr size_t kMaxTokenBytes = 4096;

// The files of a credentials folder. A client needs only the first two.
inline constexpr char kTokenFileName[] = "token";
inline constexpr char kCaFileName[] = "ca.crt";
inline constexpr char kReadTokenFileName[] = "read-token";
inline constexpr char kCertificateFileName[] = "tls.crt";
inline constexpr char kKeyFileName[] = "tls.key";

// A server accepts all of them, and a caller sends the first. Empty if all are commented out.
using Tokens = std::vector<std::string>;

// Takes one token from each line that is neither empty nor a comment. `source` names the text in
// errors, which never show a token.
absl::StatusOr<Tokens> ParseTokens(const std::string& source, const std::string& bytes,
                                   size_t min_bytes);
// Parses `file`, or else `text`. Without either it opens nothing.
absl::Status WatchTokens(const std::string& role, const std::string& text, const std::string& file,
                         size_t min_bytes, Watched<Tokens>& watched);

// Empty if it is not set.
std::string FromEnvironment(const char* name);
absl::StatusOr<bool> FlagFromEnvironment(const char* name, bool if_unset = false);

// What a caller shows to shards, and checks them with. Thread-safe.
class Credentials {
 public:
  // Each may be empty. A CA or a certificate turns TLS on.
  struct Options {
    std::string token;
    std::string token_file;
    std::string tls_ca;
    std::string tls_cert;
    std::string tls_key;
    // The name that a shard's certificate must have, in place of the host that is dialled.
    std::string tls_server_name;
    // The token may travel unencrypted beyond loopback.
    bool insecure = false;
    size_t min_token_bytes = 1;
  };

  // Arguments or flags. What is not set comes from its variable, and an empty one is off. Any of
  // these wins over any variable. Among these, or among the variables, the folder comes last.
  struct Given {
    absl::StatusOr<Options> ForClient() const;
    // The folder also gives the certificate and its key.
    absl::StatusOr<Options> ForShard() const;
    // The credentials folder, or empty.
    std::string Folder() const;

    std::optional<std::string> token = std::nullopt;
    std::optional<std::string> token_file = std::nullopt;
    std::optional<std::string> tls_ca = std::nullopt;
    std::optional<std::string> tls_cert = std::nullopt;
    std::optional<std::string> tls_key = std::nullopt;
    std::optional<std::string> tls_server_name = std::nullopt;
    std::optional<std::string> folder = std::nullopt;
    std::optional<bool> insecure = std::nullopt;
  };

  static absl::StatusOr<std::shared_ptr<Credentials>> Open(const Options& options);
  static absl::StatusOr<std::shared_ptr<Credentials>> OpenForClient(const Given& given);

  // Null without a token.
  std::shared_ptr<const Tokens> tokens() const { return tokens_.get(); }
  // Null without TLS.
  std::shared_ptr<const TlsMaterial> tls() const { return tls_.get(); }
  const std::string& server_name() const { return server_name_; }
  // What the certificate of the shard at `address` must be for.
  std::string ServerNameFor(const Address& address) const {
    return server_name_.empty() ? address.BareHost() : server_name_;
  }

  // There is a token, and neither TLS nor consent to go without.
  bool is_for_loopback_only() const { return is_for_loopback_only_; }
  // UNAUTHENTICATED if the token must not be sent to `address`.
  absl::Status CheckMayDial(const std::string& address) const;

  // Reads the files again, and says what is wrong with them.
  absl::Status Refresh();
  // The same at most once a second, and in silence.
  void RefreshIfDue();

 private:
  Watched<Tokens> tokens_;
  Watched<TlsMaterial> tls_;
  std::string server_name_;
  bool is_for_loopback_only_ = false;
  bool has_files_ = false;
  std::atomic<int64_t> refreshed_second_ = 0;
};

}  // namespace paramd
