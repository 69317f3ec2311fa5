#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/base/bulk_work.h"
#include "server/log/log_frames.h"

// Copies a log byte for byte while it is being written.
namespace paramd::server {

using SendLogBytes = std::function<Task<absl::Status>(LogOffset, std::string)>;
// Awaits send() for runs of the whole frames that follow `from`. If its byte is 0, its segment is a
// position, and they are all that a replay after that needs.
// NOT_FOUND if the log has been trimmed past there.
Task<absl::Status> ReadLogBytes(const LogPlace& place, LogOffset from, const SendLogBytes& send,
                                BulkWork& work);

// Where those runs go. Its folder must exist. Its calls block. Not thread-safe.
class LogCopy {
 public:
  explicit LogCopy(LogPlace place) : place_(std::move(place)) {}

  LogOffset end() const { return end_; }
  absl::Status Append(LogOffset place, std::string_view bytes);
  absl::Status Sync();

 private:
  LogPlace place_;
  std::unique_ptr<OpenFile> file_;
  LogOffset end_;
  bool is_synced_ = true;
};

}  // namespace paramd::server
