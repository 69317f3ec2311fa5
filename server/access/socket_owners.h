#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/net/address.h"

namespace paramd::server {

// Asks Linux which user has the other end of a loopback connection, as `ss -e` does. Thread-safe.
class SocketOwners {
 public:
  // Fails on a kernel without sock_diag.
  static absl::StatusOr<std::unique_ptr<SocketOwners>> Open();
  ~SocketOwners();
  SocketOwners(const SocketOwners&) = delete;
  SocketOwners& operator=(const SocketOwners&) = delete;

  // `peer` is as gRPC or libevent writes it. Null if no process here has that socket open.
  std::optional<uid_t> Find(std::string_view peer, const Address& listen);

 private:
  explicit SocketOwners(int fd) : fd_(fd) {}

  // Keeps each question and its answer together.
  absl::Mutex mu_;
  const int fd_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
