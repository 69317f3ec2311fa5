#include "server/base/bulk_work.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kProgressInterval = absl::Seconds(1);
constexpr int kLinesPerLogEntry = 5;

}  // namespace

BulkWork::BulkWork(const Call& call, Report report)
    : call_(call.In(Lane::kBulk)),
      report_(std::move(report)),
      slice_(call.executor(), Lane::kBulk) {}

void BulkWork::Begin(std::string doing, int64_t total_bytes) {
  doing_ = std::move(doing);
  total_bytes_ = total_bytes;
  done_bytes_ = 0;
  step_.reset();
  lines_ = 0;
  next_line_ = call_.executor().Now() + kProgressInterval;
}

Task<absl::Status> BulkWork::Advance(int64_t bytes) {
  done_bytes_ += bytes;
  if (slice_.is_spent()) {
    if (call_.executor().Now() >= next_line_) ReportProgress();
    co_await slice_.Yield();
  }
  co_return call_.interruption();
}

void BulkWork::ReportProgress() {
  next_line_ = call_.executor().Now() + kProgressInterval;
  const std::string line = doing_ + ": " + FormatBytes(done_bytes_) +
                           (total_bytes_ > 0 ? " of " + FormatBytes(total_bytes_) : " so far");
  if (report_) report_(step_ ? absl::StrCat(line, ", at step ", *step_) : line);
  if (++lines_ % kLinesPerLogEntry == 0) spdlog::info("{}", line);
}

}  // namespace paramd::server
