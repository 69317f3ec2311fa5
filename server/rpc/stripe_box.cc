#include "server/rpc/stripe_box.h"

#include <sys/random.h>

#include <algorithm>
#include <utility>

#include "common/channel/frame_connection.h"

namespace paramd::server {

StripeBox::Ticket StripeBox::Expect(int count) {
  if (count < 1 || count > kMaxStripes) return nullptr;
  std::string secret(kStripeSecretBytes, '\0');
  if (getrandom(secret.data(), secret.size(), 0) != std::ssize(secret)) return nullptr;
  Ticket ticket(new std::string(secret), [this](const std::string* spent) {
    const absl::MutexLock lock(&mu_);
    expected_.erase(*std::unique_ptr<const std::string>(spent));
  });
  const absl::MutexLock lock(&mu_);
  expected_[secret].resize(count);
  return ticket;
}

bool StripeBox::Put(const std::string& secret, size_t index, UniqueFd socket) {
  const absl::MutexLock lock(&mu_);
  const auto found = expected_.find(secret);
  if (found == expected_.end() || index >= found->second.size() || found->second[index].is_open())
    return false;
  found->second[index] = std::move(socket);
  return found->second[index].is_open();
}

absl::StatusOr<std::vector<UniqueFd>> StripeBox::Take(const Ticket& ticket) {
  const absl::MutexLock lock(&mu_);
  std::vector<UniqueFd> sockets = std::exchange(expected_[*ticket], {});
  if (!sockets.empty() && std::ranges::all_of(sockets, &UniqueFd::is_open)) return sockets;
  return absl::UnavailableError("some of the stripes' connections have not come");
}

}  // namespace paramd::server
