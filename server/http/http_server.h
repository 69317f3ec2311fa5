#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/net/address.h"
#include "server/access/access.h"

namespace paramd::server {

struct HttpRequest {
  // Empty if it is absent. `name` is in lower case.
  std::string Header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }

  // "GET" also stands for HEAD. Empty for any method but those and POST.
  std::string method;
  // Still percent-encoded.
  std::string path;
  std::string query;
  std::map<std::string, std::string> headers;
  std::string body;
  std::string peer;
  bool has_certificate = false;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  std::map<std::string, std::string> headers = {};
};

std::string PercentDecode(std::string_view text, bool plus_is_space);

// HTTP/1.1, over TLS if `access` has a certificate. One thread tends all connections, so callers
// who are slow or many cannot keep a health probe waiting. It serves until it is destroyed.
// Thread-safe.
class HttpServer {
 public:
  struct Options {
    Address listen;
    const Access* access = nullptr;
    // Runs first, on that thread, and must not wait. It may answer.
    std::function<std::optional<HttpResponse>(const HttpRequest&)> screen;
    // For the rest, on a few other threads.
    std::function<HttpResponse(const HttpRequest&)> answer;
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Options options);
  virtual ~HttpServer() = default;
};

}  // namespace paramd::server
