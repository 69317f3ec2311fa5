#include "server/checkpoint/log_writer.h"

#include <utility>

#include "proto/status.h"

namespace paramd::server {

LogWriter::LogWriter(LogPlace place, Report report)
    : place_(std::move(place)), report_(std::move(report)), thread_([this] { KeepSyncing(); }) {}

LogWriter::~LogWriter() {
  {
    const absl::MutexLock lock(&mu_);
    stopping_ = true;
  }
  thread_.join();
}

absl::Status LogWriter::BeginSegment(int64_t position) {
  if (position == start_) return absl::OkStatus();
  if (file_ != nullptr) PARAMD_RETURN_IF_ERROR(file_->Sync());
  PARAMD_ASSIGN_OR_RETURN(File file, File::Create(SegmentPath(place_, position)));
  PARAMD_RETURN_IF_ERROR(SyncFolder(place_.folder));
  start_ = position;
  size_ = 0;
  const absl::MutexLock lock(&mu_);
  file_ = std::make_shared<File>(std::move(file));
  return absl::OkStatus();
}

absl::Status LogWriter::Append(const peer::LogFrame& frame) {
  EncodeFrame(frame, buffer_);
  PARAMD_RETURN_IF_ERROR(file_->WriteAt(size_, buffer_.data(), buffer_.size()));
  size_ += std::ssize(buffer_);
  return absl::OkStatus();
}

void LogWriter::Complete(int64_t position) {
  const absl::MutexLock lock(&mu_);
  complete_ = position;
}

void LogWriter::KeepSyncing() {
  int64_t synced = 0;
  const auto has_work = [&] { return complete_ > synced || stopping_; };
  while (true) {
    std::shared_ptr<const File> file;
    {
      const absl::MutexLock lock(&mu_, absl::Condition(&has_work));
      if (stopping_) return;
      file = file_;
      synced = complete_;
    }
    // After a failed sync the kernel may have dropped the pages, so a later success means nothing.
    if (const absl::Status status = file->Sync(); !status.ok()) return report_(status);
    report_(synced);
  }
}

}  // namespace paramd::server
