#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace paramd::server {

// How a node proves itself to the store, and checks the store. Files are read anew for each
// connection or request, so they may be rotated. An empty field is unused.
struct StoreCredentials {
  // Of the store's certificate. Otherwise those of the system count.
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  // For etcd alone.
  std::string user;
  // The user's password, or a token for Kubernetes.
  std::string secret_file;
};

// Makes one request at a time, and keeps its connections. Its calls block. Thread-safe.
class HttpClient {
 public:
  struct Response {
    int status = 0;
    std::string body;
  };

  explicit HttpClient(StoreCredentials credentials);

  const StoreCredentials& credentials() const { return credentials_; }
  absl::StatusOr<std::string> ReadSecret() const;
  // `body` is JSON. UNAUTHENTICATED if TLS fails, and UNAVAILABLE if no answer comes in time.
  absl::StatusOr<Response> Ask(const char* method, const std::string& url,
                               const std::string& authorization, const std::string& body);

 private:
  const StoreCredentials credentials_;
  absl::Mutex mu_;
  std::unique_ptr<void, void (*)(void*)> curl_ ABSL_GUARDED_BY(mu_);
};

// For a response that the caller has no use for. Both stores explain theirs in JSON.
absl::Status ErrorOf(const HttpClient::Response& response);

}  // namespace paramd::server
