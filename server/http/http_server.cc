// All of the server's contact with libevent.

#include "server/http/http_server.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/base/status.h"
#include "event2/buffer.h"
#include "event2/bufferevent.h"
#include "event2/bufferevent_ssl.h"
#include "event2/event.h"
#include "event2/http.h"
#include "event2/keyvalq_struct.h"
#include "openssl/ssl.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr int kMaxHeaderBytes = 64 << 10;
constexpr int kMaxBodyBytes = 512 << 10;
constexpr int kIdleSeconds = 30;
constexpr int kAnsweringThreads = 4;
constexpr size_t kMaxQueuedRequests = 128;

template <auto kFree>
struct Freer {
  template <class T>
  void operator()(T* pointer) const {
    kFree(pointer);
  }
};
template <class T, auto kFree>
using Owned = std::unique_ptr<T, Freer<kFree>>;

// libevent bounds headers and bodies, but not a chunk's size line, nor what comes during a reply.
void HangUpOnFlood(evbuffer* input, const evbuffer_cb_info* /*change*/, void* connection) {
  if (evbuffer_get_length(input) <= kMaxHeaderBytes + 2 * kMaxBodyBytes) return;
  const int fd = bufferevent_getfd(static_cast<bufferevent*>(connection));
  constexpr linger kReset = {.l_onoff = 1, .l_linger = 0};
  setsockopt(fd, SOL_SOCKET, SO_LINGER, &kReset, sizeof(kReset));
  shutdown(fd, SHUT_RDWR);
}

// A wildcard takes both IPv4 and IPv6, as it does for gRPC, since a pod may have only one of them.
evhttp_bound_socket* BindHttp(evhttp* http, const Address& address) {
  if (!address.IsWildcard()) {
    return evhttp_bind_socket_with_handle(http, address.BareHost().c_str(), address.port);
  }
  const int fd = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return evhttp_bind_socket_with_handle(http, "0.0.0.0", address.port);
  constexpr int kOff = 0;
  setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &kOff, sizeof(kOff));
  evutil_make_listen_socket_reuseable(fd);
  const sockaddr_in6 any{.sin6_family = AF_INET6, .sin6_port = htons(address.port)};
  if (bind(fd, reinterpret_cast<const sockaddr*>(&any), sizeof(any)) == 0 &&
      listen(fd, SOMAXCONN) == 0) {
    return evhttp_accept_socket_with_handle(http, fd);
  }
  close(fd);
  return nullptr;
}

bufferevent* BufferOf(evhttp_request* raw) {
  return evhttp_connection_get_bufferevent(evhttp_request_get_connection(raw));
}

HttpRequest ReadRequest(evhttp_request* raw) {
  const auto text = [](const char* maybe) { return maybe != nullptr ? maybe : ""; };
  HttpRequest request;
  const evhttp_cmd_type command = evhttp_request_get_command(raw);
  if (command == EVHTTP_REQ_GET || command == EVHTTP_REQ_HEAD) request.method = "GET";
  if (command == EVHTTP_REQ_POST) request.method = "POST";
  if (const evhttp_uri* uri = evhttp_request_get_evhttp_uri(raw)) {
    request.path = text(evhttp_uri_get_path(uri));
    request.query = text(evhttp_uri_get_query(uri));
  }
  for (const evkeyval* header = evhttp_request_get_input_headers(raw)->tqh_first; header != nullptr;
       header = header->next.tqe_next) {
    request.headers.emplace(absl::AsciiStrToLower(header->key), header->value);
  }
  evbuffer* body = evhttp_request_get_input_buffer(raw);
  request.body.resize(evbuffer_get_length(body));
  evbuffer_remove(body, request.body.data(), request.body.size());

  // It is `char*` until libevent 2.2.
  const auto peer_of = [&]<class Host>(void (*get)(evhttp_connection*, Host*, ev_uint16_t*)) {
    Host host = nullptr;
    ev_uint16_t port = 0;
    get(evhttp_request_get_connection(raw), &host, &port);
    return absl::StrCat(text(host), ":", port);
  };
  request.peer = peer_of(evhttp_connection_get_peer);
  if (const SSL* ssl = bufferevent_openssl_get_ssl(BufferOf(raw))) {
    request.has_certificate = Owned<X509, X509_free>(SSL_get_peer_certificate(ssl)) != nullptr &&
                              SSL_get_verify_result(ssl) == X509_V_OK;
  }
  return request;
}

// Frees `raw`, at once if its caller has gone.
void Reply(evhttp_request* raw, const HttpResponse& response) {
  evkeyvalq* headers = evhttp_request_get_output_headers(raw);
  for (const auto& [name, value] : response.headers) {
    evhttp_add_header(headers, name.c_str(), value.c_str());
  }
  evhttp_add_header(headers, "Content-Type", response.content_type.c_str());
  evhttp_add_header(headers, "Content-Length", absl::StrCat(response.body.size()).c_str());
  evhttp_add_header(headers, "Cache-Control", "no-store");
  evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
  if (evhttp_request_get_command(raw) != EVHTTP_REQ_HEAD) {
    evbuffer_add(evhttp_request_get_output_buffer(raw), response.body.data(), response.body.size());
  }
  evhttp_send_reply(raw, response.status, nullptr, nullptr);
}

// An exception must not unwind through libevent, nor end a thread.
template <class Handler>
auto Guarded(const Handler& handler, const HttpRequest& request) {
  decltype(handler(request)) response;
  const absl::Status status = Contained([&] {
    response = handler(request);
    return absl::OkStatus();
  });
  if (status.ok()) return response;
  spdlog::error("failed to answer an HTTP request: {}", std::string(status.message()));
  return response = HttpResponse{500, "text/plain", "the server failed; its log says why\n"};
}

class EventServer final : public HttpServer {
 public:
  explicit EventServer(Options options) : options_(std::move(options)) {}

  ~EventServer() override {
    {
      const absl::MutexLock lock(&mu_);
      closing_ = true;
    }
    answerers_.clear();
    if (loop_.joinable()) {
      eventfd_write(wake_fd_, 1);
      loop_.join();
    }
    for (const auto* left : {&waiting_, &answered_}) {
      for (const Exchange& exchange : *left) Reply(exchange.raw, Busy());
    }
    wake_.reset();
    close(wake_fd_);
  }

  absl::Status Listen() {
    event_set_log_callback(
        [](int /*severity*/, const char* text) { spdlog::debug("HTTP: {}", text); });
    base_.reset(event_base_new());
    if (base_ == nullptr || wake_fd_ < 0) return Exhausted("no file descriptors are left for HTTP");
    http_.reset(evhttp_new(base_.get()));
    evhttp_set_max_headers_size(http_.get(), kMaxHeaderBytes);
    evhttp_set_max_body_size(http_.get(), kMaxBodyBytes);
    evhttp_set_timeout(http_.get(), kIdleSeconds);
    evhttp_set_allowed_methods(http_.get(), UINT16_MAX);
    evhttp_set_bevcb(
        http_.get(),
        [](event_base* base, void* self) { return static_cast<EventServer*>(self)->Accept(base); },
        this);
    evhttp_set_gencb(
        http_.get(),
        [](evhttp_request* raw, void* self) { static_cast<EventServer*>(self)->Take(raw); }, this);
    const Address& address = options_.listen;
    evhttp_bound_socket* bound = BindHttp(http_.get(), address);
    if (bound == nullptr) {
      return absl::UnavailableError(absl::StrFormat(
          "cannot listen for HTTP on %s: the port is taken, or the address is not this machine's",
          address.ToString()));
    }
    // Connections inherit it. Otherwise a reply of several TLS records waits for a delayed ACK.
    constexpr int kOn = 1;
    setsockopt(evhttp_bound_socket_get_fd(bound), IPPROTO_TCP, TCP_NODELAY, &kOn, sizeof(kOn));
    const auto on_wake = [](evutil_socket_t /*fd*/, auto /*events*/, void* self) {
      static_cast<EventServer*>(self)->SendAnswers();
    };
    wake_.reset(event_new(base_.get(), wake_fd_, EV_READ | EV_PERSIST, on_wake, this));
    event_add(wake_.get(), nullptr);
    loop_ = std::thread([this] { event_base_dispatch(base_.get()); });
    for (int i = 0; i < kAnsweringThreads; ++i) answerers_.emplace_back([this] { Answer(); });
    return absl::OkStatus();
  }

 private:
  struct Exchange {
    // Only the loop's thread may use it.
    evhttp_request* raw = nullptr;
    HttpRequest request;
    HttpResponse response;
  };

  static HttpResponse Busy() {
    return {503, "application/json", R"({"code":"UNAVAILABLE","error":"the server is busy"})"};
  }

  bufferevent* Accept(event_base* base) const {
    bufferevent* connection = nullptr;
    if (const std::shared_ptr<const TlsMaterial> tls = options_.access->tls()) {
      SSL* ssl = SSL_new(tls->context.get());
      if (ssl == nullptr) return nullptr;
      // A certificate is optional here, for the sake of health probes.
      if (options_.access->wants_certificates()) SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
      connection = bufferevent_openssl_socket_new(base, -1, ssl, BUFFEREVENT_SSL_ACCEPTING,
                                                  BEV_OPT_CLOSE_ON_FREE);
    } else {
      connection = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    }
    if (connection != nullptr)
      evbuffer_add_cb(bufferevent_get_input(connection), HangUpOnFlood, connection);
    return connection;
  }

  void Take(evhttp_request* raw) {
    // libevent falls back on plain text if Accept runs out of memory.
    if (options_.access->tls() != nullptr &&
        bufferevent_openssl_get_ssl(BufferOf(raw)) == nullptr) {
      return Reply(raw, Busy());
    }
    HttpRequest request = ReadRequest(raw);
    if (const auto response = Guarded(options_.screen, request)) return Reply(raw, *response);
    // Nothing may happen on the connection until the reply.
    bufferevent_disable(BufferOf(raw), EV_READ);
    {
      const absl::MutexLock lock(&mu_);
      if (waiting_.size() < kMaxQueuedRequests)
        return waiting_.push_back({raw, std::move(request)});
    }
    Reply(raw, Busy());
  }

  void Answer() {
    const auto has_work = [this] {
      mu_.AssertHeld();
      return closing_ || !waiting_.empty();
    };
    while (true) {
      Exchange exchange;
      {
        const absl::MutexLock lock(&mu_);
        mu_.Await(absl::Condition(&has_work));
        if (closing_) return;
        exchange = std::move(waiting_.front());
        waiting_.pop_front();
      }
      exchange.response = Guarded(options_.answer, exchange.request);
      const absl::MutexLock lock(&mu_);
      answered_.push_back(std::move(exchange));
      eventfd_write(wake_fd_, 1);
    }
  }

  void SendAnswers() {
    eventfd_t wakes = 0;
    eventfd_read(wake_fd_, &wakes);
    std::deque<Exchange> answered;
    {
      const absl::MutexLock lock(&mu_);
      answered.swap(answered_);
      if (closing_) event_base_loopbreak(base_.get());
    }
    for (const Exchange& exchange : answered) Reply(exchange.raw, exchange.response);
  }

  const Options options_;
  const int wake_fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  Owned<event_base, event_base_free> base_;
  Owned<evhttp, evhttp_free> http_;
  Owned<::event, event_free> wake_;

  absl::Mutex mu_;
  bool closing_ ABSL_GUARDED_BY(mu_) = false;
  std::deque<Exchange> waiting_ ABSL_GUARDED_BY(mu_);
  std::deque<Exchange> answered_ ABSL_GUARDED_BY(mu_);

  std::thread loop_;
  std::vector<std::jthread> answerers_;
};

}  // namespace

std::string PercentDecode(std::string_view text, bool plus_is_space) {
  size_t size = 0;
  const Owned<char, std::free> decoded(
      evhttp_uridecode(std::string(text).c_str(), plus_is_space ? 1 : 0, &size));
  if (decoded == nullptr) throw std::bad_alloc();
  return {decoded.get(), size};
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Options options) {
  auto server = std::make_unique<EventServer>(std::move(options));
  PARAMD_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace paramd::server
