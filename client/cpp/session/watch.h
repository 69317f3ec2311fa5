#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cpp/session/session.h"

namespace paramd::client {

// A WatchLearningRate stream that opens itself again when its connection is lost. Not thread-safe.
class Watch {
 public:
  Watch(std::shared_ptr<Session> session, int64_t from_step)
      : session_(std::move(session)), from_step_(from_step) {}

  // Waits for shard 0, until `latest`. Next does that if need be.
  absl::Status Open(absl::Time latest);
  // Empty if nothing came by the deadline. Shard 0 is not awaited beyond `latest`.
  absl::StatusOr<std::optional<v1::Rates>> Next(absl::Time deadline, absl::Time latest);
  // Whether the stream has been lost since this was last asked.
  bool TakeStreamLost() { return std::exchange(stream_lost_, false); }

 private:
  const std::shared_ptr<Session> session_;
  const int64_t from_step_;
  v1::WatchLearningRateResponse response_;
  bool stream_lost_ = false;
  std::optional<GrpcCalls> calls_;
};

}  // namespace paramd::client
