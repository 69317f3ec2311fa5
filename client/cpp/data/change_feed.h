#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/cpp/data/change_batches.h"
#include "client/cpp/data/change_cursor.h"
#include "client/cpp/session/session.h"
#include "paramd/changes.h"

namespace paramd::client {

// One copy of a job's changes after another, as ChangeReader gives them. Not thread-safe.
class ChangeFeed {
 public:
  ChangeFeed(std::shared_ptr<Session> session, ChangeOptions options)
      : session_(std::move(session)),
        options_(std::move(options)),
        cursor_(ChangeCursor::Parse(options_.since)) {}

  absl::StatusOr<std::optional<Change>> Next();

 private:
  // Returns once there is something to tell the reader.
  absl::Status Open();
  absl::StatusOr<Change> NextOfCopy();

  const std::shared_ptr<Session> session_;
  const ChangeOptions options_;
  // That of the last change that was given.
  ChangeCursor cursor_;
  // The step of that change, if it was complete.
  std::optional<int64_t> complete_step_;
  absl::Time next_opening_ = absl::InfinitePast();

  std::optional<ChangeBatches> copy_;
  bool is_first_batch_ = true;
  absl::Duration reading_time_;
};

}  // namespace paramd::client
