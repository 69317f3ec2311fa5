#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "paramd/client.h"
#include "proto/address.h"

// The subcommands of `paramd`. main.cc describes their flags.
namespace paramd::cli {

struct ServeFlags {
  std::string listen;
  int shard = 0;
  std::string peers;
  std::string advertise;
  std::optional<int64_t> memory_limit_bytes;
  std::optional<int> threads;
  std::string device = "cpu";
  std::string instruction_set;
  bool insecure = false;
  double stall_timeout_seconds = 600;
  std::string log_level = "info";
  int parent_pid = 0;
};

// What the commands that talk to a cluster share.
struct ClientFlags {
  absl::StatusOr<Client> Connect() const {
    return Client::Connect(address, {.timeout = absl::Seconds(timeout_seconds)});
  }

  std::string address = kDefaultAddress;
  double timeout_seconds = 5;
  std::string job;
  bool json = false;
};

struct RateFlags {
  RateQuery query;
  bool watch = false;
  std::string config_file;
};

// Returns when the process is told to stop.
absl::Status Serve(const ServeFlags& flags);
absl::Status PrintStatus(const ClientFlags& flags);
absl::Status PrintRates(const ClientFlags& flags, const RateFlags& rate_flags);

}  // namespace paramd::cli
