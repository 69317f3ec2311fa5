#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

// Says in the server's log how long work is getting on. Quick work says nothing.
class ProgressLog {
 public:
  // `total_bytes` is 0 if it is not known.
  ProgressLog(std::string doing, int64_t total_bytes)
      : doing_(std::move(doing)), total_bytes_(total_bytes) {}

  void Add(int64_t bytes) {
    done_bytes_ += bytes;
    if (absl::Now() < next_line_) return;
    next_line_ = absl::Now() + kInterval;
    spdlog::info("{}: {}{}", doing_, FormatBytes(done_bytes_),
                 total_bytes_ > 0 ? " of " + FormatBytes(total_bytes_) : " so far");
  }

 private:
  static constexpr absl::Duration kInterval = absl::Seconds(5);

  std::string doing_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  absl::Time next_line_ = absl::Now() + kInterval;
};

}  // namespace paramd::server
