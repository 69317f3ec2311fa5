#include "client/cpp/transport/owned_connection.h"

#include <pthread.h>

#include <set>

#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/link.h"

namespace paramd::client {
namespace {

// The descriptors of all direct connections. Thread-safe.
class OpenSockets {
 public:
  // Never destroyed, since a connection may be closed while the process exits.
  static OpenSockets& Get() {
    static auto* const sockets = new OpenSockets;
    return *sockets;
  }

  void Add(int fd) {
    const absl::MutexLock lock(&mu_);
    fds_.insert(fd);
  }
  void Remove(int fd) {
    const absl::MutexLock lock(&mu_);
    fds_.erase(fd);
  }

 private:
  OpenSockets() { pthread_atfork(BeforeFork, InParent, InChild); }

  // The lock is held through a fork, which the analysis cannot follow. A child leaves it held, and
  // makes no connections.
  static void BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (!Get().is_child_) Get().mu_.Lock();
  }
  static void InParent() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (!Get().is_child_) Get().mu_.Unlock();
  }
  static void InChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (std::exchange(Get().is_child_, true)) return;
    for (const int fd : Get().fds_) close(fd);
  }

  bool is_child_ = false;
  absl::Mutex mu_;
  std::set<int> fds_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

void CloseConnection::operator()(FrameConnection* connection) const {
  if (!CheckNotForked().ok()) return;
  OpenSockets::Get().Remove(connection->socket().fd());
  if (const std::optional<Stripes>& stripes = connection->socket().stripes()) {
    for (const UniqueFd& socket : stripes->sockets()) OpenSockets::Get().Remove(socket.get());
  }
  delete connection;
}

OwnedConnection OwnConnection(UniqueFd fd) {
  OwnedConnection connection(new FrameConnection(std::move(fd)));
  OpenSockets::Get().Add(connection->socket().fd());
  return connection;
}

void OwnStripes(FrameConnection& connection, Stripes stripes) {
  for (const UniqueFd& socket : stripes.sockets()) OpenSockets::Get().Add(socket.get());
  connection.socket().UseStripes(std::move(stripes));
}

}  // namespace paramd::client
