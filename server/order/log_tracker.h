#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "server/checkpoint/acknowledged_mark.h"
#include "server/step/records.h"

namespace paramd::server {

// What shard 0 has heard of one job's logs in one epoch. Not thread-safe.
class LogTracker {
 public:
  using Point = AcknowledgedMark::Point;

  // `shard_count` is 0 for a job without a log.
  LogTracker(int shard_count, Point start) : shards_(shard_count), durable_(start) {}

  void NoteRecord(Point point);
  void Receive(int shard, const peer::Notice::Durable& news);

  // Up to where every log is synced.
  Point durable() const { return durable_; }
  // The shard whose log is furthest behind.
  int Laggard() const;
  // Whether every shard has opened its log, or said why it cannot.
  bool HasHeardFromAll() const { return heard_from_ == std::ssize(shards_); }
  // A shard whose log cannot be written, and why.
  std::optional<std::pair<int, std::string>> Fault() const;
  bool AnyIsShortOfRoom() const;

  // Around a writer's wait for a sync.
  void BeginWait();
  void EndWait();
  // For how long some write has waited for a disk, before or after it was applied.
  absl::Duration Waited() const;

 private:
  // Empty until the shard has been heard from.
  std::vector<std::optional<peer::Notice::Durable>> shards_;
  int heard_from_ = 0;
  int faults_ = 0;
  Point durable_;
  std::deque<Point> pending_;

  int waiters_ = 0;
  absl::Time wait_began_;
  absl::Duration waited_;
};

}  // namespace paramd::server
