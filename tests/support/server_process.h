#pragma once

#include <arpa/inet.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

namespace paramd {

// A real server of one shard on loopback: $PARAMD_SERVER, or else build/bin/paramd.
class ServerProcess {
 public:
  explicit ServerProcess(const std::string& device = "cpu") {
    // Bound but not listening, it keeps the port from others, yet lets the server bind it.
    const int yes = 1;
    sockaddr_in bound{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(bound);
    if (setsockopt(placeholder_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
        bind(placeholder_, reinterpret_cast<sockaddr*>(&bound), size) != 0 ||
        getsockname(placeholder_, reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
      throw std::runtime_error("there is no free port");
    }
    address_ = "127.0.0.1:" + std::to_string(ntohs(bound.sin_port));

    const char* program = std::getenv("PARAMD_SERVER");
    std::vector<std::string> words = {program != nullptr ? program : "build/bin/paramd",
                                      "serve",
                                      "--in-memory",
                                      "--listen=" + address_,
                                      "--device=" + device,
                                      "--log-level=warning",
                                      "--parent-pid=" + std::to_string(getpid())};
    std::vector<char*> arguments(words.size() + 1);
    for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    if (posix_spawn(&pid_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) {
      throw std::runtime_error("cannot start " + words[0]);
    }
  }

  ~ServerProcess() {
    kill(pid_, SIGTERM);
    waitpid(pid_, nullptr, 0);
    close(placeholder_);
  }

  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  const std::string& address() const { return address_; }

 private:
  const int placeholder_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string address_;
  pid_t pid_ = 0;
};

}  // namespace paramd
