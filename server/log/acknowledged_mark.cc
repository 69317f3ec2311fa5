#include "server/log/acknowledged_mark.h"

#include <algorithm>
#include <cstddef>

#include "common/base/status.h"
#include "server/base/checksum.h"

namespace paramd::server {
namespace {

// Within one sector, which a disk writes whole or not at all.
struct StoredMark {
  uint64_t ChecksumFor(uint64_t job_id) const {
    return Checksum({reinterpret_cast<const char*>(&point), sizeof(point)}, job_id);
  }

  LogPoint point;
  uint64_t checksum = 0;
};

static_assert(sizeof(StoredMark) == 24);

}  // namespace

absl::StatusOr<std::optional<LogPoint>> AcknowledgedMark::Read(FileSystem& files, const Path& path,
                                                               uint64_t job_id) {
  StoredMark mark;
  const FileSystem::Opened file = files.Open(path);
  const absl::Status status = file.ok() ? (*file)->ReadAt(0, &mark, sizeof(mark)) : file.status();
  if (absl::IsNotFound(status) || absl::IsDataLoss(status)) return std::nullopt;
  PARAMD_RETURN_IF_ERROR(status);
  if (mark.checksum != mark.ChecksumFor(job_id)) return std::nullopt;
  return mark.point;
}

void AcknowledgedMark::Raise(LogPoint point) {
  const absl::MutexLock lock(&mu_);
  if (point.position <= position_) return;
  if (!file_) {
    FileSystem::Opened file = files_.Overwrite(path_);
    if (!file.ok()) return;
    file_ = *std::move(file);
  }
  StoredMark mark{point};
  mark.checksum = mark.ChecksumFor(job_id_);
  if (file_->WriteAt(0, &mark, sizeof(mark)).ok()) position_ = point.position;
}

void AcknowledgedMark::Sync() {
  absl::ReleasableMutexLock lock(&mu_);
  const OpenFile* const file = file_.get();
  const int64_t position = position_;
  const int64_t synced = synced_position_;
  lock.Release();
  if (position == synced || !file->SyncData().ok()) return;
  if (synced == 0 && !files_.SyncFolder(path_.parent_path()).ok()) return;
  const absl::MutexLock again(&mu_);
  synced_position_ = std::max(synced_position_, position);
}

}  // namespace paramd::server
