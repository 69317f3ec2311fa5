#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/cpp/session.h"

namespace paramd::client {

// A WatchLearningRate stream that opens itself again when its connection is lost.
class Watch {
 public:
  Watch(std::shared_ptr<Session> session, int64_t from_step)
      : session_(std::move(session)), from_step_(from_step) {}

  // Empty if nothing came by the deadline.
  absl::StatusOr<std::optional<v1::Rates>> Next(absl::Time deadline);

 private:
  absl::Status Open();

  const std::shared_ptr<Session> session_;
  const int64_t from_step_;
  v1::WatchLearningRateResponse response_;
  std::optional<CallSet> calls_;
};

}  // namespace paramd::client
