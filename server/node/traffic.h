#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string_view>

#include "absl/status/status.h"
#include "common/base/histogram.h"
#include "paramd/v1/service.pb.h"

namespace paramd::server {

// From 100 microseconds to the default step timeout.
inline constexpr std::array<int64_t, 19> kLatencyBoundsMicros = {
    100,       250,        500,        1'000,      2'500,      5'000,     10'000,
    25'000,    50'000,     100'000,    250'000,    500'000,    1'000'000, 2'500'000,
    5'000'000, 10'000'000, 30'000'000, 60'000'000, 600'000'000};

// Counts a shard's calls since it started, without a lock. Thread-safe.
class Traffic {
 public:
  using Counter = std::atomic<int64_t>;
  static constexpr int kCodes = 17;

  struct Calls {
    Histogram<kLatencyBoundsMicros, Counter> latency;
    std::array<Counter, kCodes> by_code{};
  };

  Traffic();

  void CountCall(std::string_view method, absl::StatusCode code, std::chrono::nanoseconds took);
  // Counts it only if it was refused or late.
  void CountPush(const absl::Status& status, const v1::WriteResult& result);
  void CountReceived(size_t bytes) { received_bytes_ += static_cast<int64_t>(bytes); }
  void CountSent(size_t bytes) { sent_bytes_ += static_cast<int64_t>(bytes); }
  // These two take a change.
  void CountDirectConnections(int64_t more) { direct_connections_ += more; }
  void CountSharedMemory(int64_t more_bytes) { shared_memory_bytes_ += more_bytes; }

  // By method, for all of ParameterService's.
  const std::map<std::string_view, Calls>& calls() const { return calls_; }
  // By reason, for every reason.
  const std::map<std::string_view, Counter>& refused_pushes() const { return refused_pushes_; }
  int64_t received_bytes() const { return received_bytes_; }
  int64_t sent_bytes() const { return sent_bytes_; }
  int64_t direct_connections() const { return direct_connections_; }
  int64_t shared_memory_bytes() const { return shared_memory_bytes_; }

 private:
  // Their keys never change.
  std::map<std::string_view, Calls> calls_;
  std::map<std::string_view, Counter> refused_pushes_;
  Counter received_bytes_ = 0;
  Counter sent_bytes_ = 0;
  Counter direct_connections_ = 0;
  Counter shared_memory_bytes_ = 0;
};

}  // namespace paramd::server
