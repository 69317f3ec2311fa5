#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/transport/link.h"
#include "google/protobuf/message.h"

namespace paramd::client {

// Repeats a unary call in the background, and drops its answers. One thread makes all such calls
// of the process, and waits for none, so a server that is silent delays only its own. Thread-safe.
class PeriodicCall {
 public:
  struct Options {
    // Asked before each call, on the shared thread. The link must outlast the series.
    std::function<const Link&()> link;
    const char* method = nullptr;
    // The most from the end of one call to the start of the next.
    absl::Duration interval;
    // For each call.
    absl::Duration timeout;
    // Gets each call's outcome, and returns whether to go on. It runs on the shared thread, so it
    // must neither block nor call Stop.
    std::function<bool(const absl::Status&)> on_outcome;
  };

  PeriodicCall(Options options, const google::protobuf::Message& request);
  ~PeriodicCall() { Stop(); }
  PeriodicCall(const PeriodicCall&) = delete;
  PeriodicCall& operator=(const PeriodicCall&) = delete;

  // No call is under way when it returns. It does nothing in a forked child, which has no calls.
  void Stop() const;

 private:
  const int64_t id_;
};

}  // namespace paramd::client
