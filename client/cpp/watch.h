#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cpp/session.h"

namespace paramd::client {

// A WatchLearningRate stream that opens itself again when its connection is lost.
class Watch {
 public:
  Watch(std::shared_ptr<Session> session, int64_t from_step)
      : session_(std::move(session)), from_step_(from_step) {}

  // Empty if nothing came by the deadline. Shard 0 is not awaited beyond `latest`.
  absl::StatusOr<std::optional<v1::Rates>> Next(absl::Time deadline, absl::Time latest);
  // Whether the stream has been lost since this was last asked.
  bool TakeBreak() { return std::exchange(has_broken_, false); }

 private:
  absl::Status Open(absl::Time latest);

  const std::shared_ptr<Session> session_;
  const int64_t from_step_;
  v1::WatchLearningRateResponse response_;
  bool has_broken_ = false;
  std::optional<CallSet> calls_;
};

}  // namespace paramd::client
