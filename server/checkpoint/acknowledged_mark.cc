#include "server/checkpoint/acknowledged_mark.h"

#include <cstddef>

#include "proto/status.h"
#include "server/checkpoint/checksum.h"

namespace paramd::server {
namespace {

// Within one sector, which a disk writes whole or not at all.
struct StoredMark {
  uint64_t ChecksumFor(uint64_t job_id) const {
    return Checksum({reinterpret_cast<const char*>(&point), sizeof(point)}, job_id);
  }

  AcknowledgedMark::Point point;
  uint64_t checksum = 0;
};

}  // namespace

absl::StatusOr<std::optional<AcknowledgedMark::Point>> AcknowledgedMark::Read(const Path& path,
                                                                              uint64_t job_id) {
  StoredMark mark;
  const absl::StatusOr<File> file = File::Open(path);
  const absl::Status status = file.ok() ? file->ReadAt(0, &mark, sizeof(mark)) : file.status();
  if (absl::IsNotFound(status) || absl::IsDataLoss(status)) return std::nullopt;
  PARAMD_RETURN_IF_ERROR(status);
  if (mark.checksum != mark.ChecksumFor(job_id)) return std::nullopt;
  return mark.point;
}

void AcknowledgedMark::Raise(Point point) {
  const absl::MutexLock lock(&mu_);
  if (point.position <= position_) return;
  if (!file_) {
    absl::StatusOr<File> file = File::Overwrite(path_);
    if (!file.ok()) return;
    file_ = *std::move(file);
  }
  StoredMark mark{point};
  mark.checksum = mark.ChecksumFor(job_id_);
  if (file_->WriteAt(0, &mark, sizeof(mark)).ok()) position_ = point.position;
}

void AcknowledgedMark::Sync() {
  mu_.Lock();
  const int64_t position = position_;
  mu_.Unlock();
  if (position == synced_position_ || !file_->SyncData().ok()) return;
  if (synced_position_ > 0 || SyncFolder(path_.parent_path()).ok()) synced_position_ = position;
}

}  // namespace paramd::server
