#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "proto/tls.h"
#include "proto/watched.h"

namespace paramd {

inline constexpr size_t kMaxTokenBytes = 4096;

// Never empty. A server accepts all of them, and a caller sends the first.
using Tokens = std::vector<std::string>;

// Takes one token from each line of `file`, or else of `text`. Without either it opens nothing.
// `role` names them in errors, which never show a token.
absl::Status WatchTokens(const std::string& role, const std::string& text, const std::string& file,
                         Watched<Tokens>& watched);

// Empty if it is not set.
std::string FromEnvironment(const char* name);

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
  };

  static absl::StatusOr<std::shared_ptr<Credentials>> Open(const Options& options);

  // Null without a token.
  std::shared_ptr<const Tokens> tokens() const { return tokens_.get(); }
  // Null without TLS.
  std::shared_ptr<const TlsMaterial> tls() const { return tls_.get(); }
  const std::string& server_name() const { return server_name_; }

  // Reads the files again, and says what is wrong with them.
  absl::Status Refresh();
  // The same at most once a second, and in silence.
  void RefreshIfDue();

 private:
  Watched<Tokens> tokens_;
  Watched<TlsMaterial> tls_;
  std::string server_name_;
  bool has_files_ = false;
  std::atomic<int64_t> refreshed_second_ = 0;
};

}  // namespace paramd
