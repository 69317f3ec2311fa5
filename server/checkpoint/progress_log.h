#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

// Passes on a line about progress to those who wait for the work. May be null.
using TellProgress = std::function<void(const std::string&)>;

// Says how long work is getting on, in the server's log and to `tell`. Quick work says nothing.
class ProgressLog {
 public:
  // `total_bytes` is 0 if it is not known.
  ProgressLog(std::string doing, int64_t total_bytes, TellProgress tell = nullptr)
      : doing_(std::move(doing)), total_bytes_(total_bytes), tell_(std::move(tell)) {}

  void Add(int64_t bytes) {
    done_bytes_ += bytes;
    if (absl::Now() < next_line_) return;
    next_line_ = absl::Now() + kInterval;
    const std::string line = doing_ + ": " + FormatBytes(done_bytes_) +
                             (total_bytes_ > 0 ? " of " + FormatBytes(total_bytes_) : " so far");
    if (tell_) tell_(line);
    if (++lines_ % kLinesPerLogEntry == 0) spdlog::info("{}", line);
  }

 private:
  static constexpr absl::Duration kInterval = absl::Seconds(1);
  static constexpr int kLinesPerLogEntry = 5;

  std::string doing_;
  int64_t total_bytes_;
  TellProgress tell_;
  int64_t done_bytes_ = 0;
  int64_t lines_ = 0;
  absl::Time next_line_ = absl::Now() + kInterval;
};

}  // namespace paramd::server
