#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/channel/unique_fd.h"

namespace paramd::server {

// Holds a client's further connections until the direct connection that expects them takes them.
// It must outlive its tickets. Thread-safe.
class StripeBox {
 public:
  // The secret that each must show. Those that have come are closed when it goes.
  using Ticket = std::shared_ptr<const std::string>;

  // Null if it cannot have so many.
  Ticket Expect(int count);
  // False if nobody expects it.
  bool Put(const std::string& secret, size_t index, UniqueFd socket);
  // Fails unless all have come.
  absl::StatusOr<std::vector<UniqueFd>> Take(const Ticket& ticket);

 private:
  absl::Mutex mu_;
  std::map<std::string, std::vector<UniqueFd>> expected_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
