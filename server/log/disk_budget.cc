#include "server/log/disk_budget.h"

#include <algorithm>

#include "common/base/file.h"

namespace paramd::server {
namespace {

// Left to the records of what has been staged, and to the small files that a recovery writes.
constexpr int64_t kDiskMarginBytes = int64_t{256} << 10;
// Small enough to add to.
constexpr int64_t kMostFreeBytes = int64_t{1} << 60;
constexpr absl::Duration kMeasurementLifetime = absl::Milliseconds(100);

}  // namespace

void DiskBudget::Update(const Load& load, int64_t free_bytes, absl::Time now) {
  free_bytes_ = std::min(free_bytes, kMostFreeBytes);
  const int64_t kept_free =
      kDiskMarginBytes + std::min(earlier_bytes_ + load.segment_bytes, checkpoint_bytes_);
  const int64_t spent_meanwhile = spent_bytes_ - load.spent_bytes;
  room_bytes_ = free_bytes_ + load.unused_bytes - load.backlog_bytes - kept_free - spent_meanwhile;
  measured_at_ = now;
}

bool DiskBudget::IsFresh(absl::Time now) const { return now < measured_at_ + kMeasurementLifetime; }

bool DiskBudget::IsAging(absl::Time now) const {
  return now >= measured_at_ + kMeasurementLifetime / 2;
}

void DiskBudget::Spend(int64_t bytes) {
  const int64_t padded = bytes + int64_t{kDiskBlockBytes};
  room_bytes_ -= padded;
  spent_bytes_ += padded;
  free_bytes_ -= bytes;
}

}  // namespace paramd::server
