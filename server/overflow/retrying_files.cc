#include "server/overflow/retrying_files.h"

#include <optional>
#include <utility>

#include "common/base/file.h"
#include "common/base/status.h"

namespace paramd::server {
namespace {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

constexpr absl::Duration kPauseAfterFailedWrite = absl::Milliseconds(100);

class AppendedFile final : public rocksdb::FSWritableFile {
 public:
  AppendedFile(RetryingFiles& files, File file) : files_(files), file_(std::move(file)) {}

  using FSWritableFile::Append;
  IOStatus Append(const rocksdb::Slice& data, const IOOptions& /*options*/,
                  IODebugContext* /*debug*/) override {
    IOStatus status = files_.Retry([&] { return file_->WriteAt(size_, data.data(), data.size()); });
    if (status.ok()) size_ += static_cast<int64_t>(data.size());
    return status;
  }
  IOStatus Close(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    file_.reset();
    return IOStatus::OK();
  }
  IOStatus Flush(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    return IOStatus::OK();
  }
  IOStatus Sync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    return IOStatus::OK();
  }
  uint64_t GetFileSize(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    return size_;
  }

 private:
  RetryingFiles& files_;
  std::optional<File> file_;
  int64_t size_ = 0;
};

class UnsyncedFolder final : public rocksdb::FSDirectory {
 public:
  IOStatus Fsync(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    return IOStatus::OK();
  }
  IOStatus Close(const IOOptions& /*options*/, IODebugContext* /*debug*/) override {
    return IOStatus::OK();
  }
};

}  // namespace

IOStatus RetryingFiles::NewWritableFile(const std::string& path,
                                        const rocksdb::FileOptions& /*options*/,
                                        std::unique_ptr<rocksdb::FSWritableFile>* file,
                                        IODebugContext* /*debug*/) {
  // No wait brings back a folder that has been removed.
  bool is_folder_gone = false;
  const IOStatus status = Retry([&] {
    absl::StatusOr<File> created = File::Create(path);
    is_folder_gone = absl::IsNotFound(created.status());
    if (!created.ok()) return is_folder_gone ? absl::OkStatus() : created.status();
    *file = std::make_unique<AppendedFile>(*this, *std::move(created));
    return absl::OkStatus();
  });
  return is_folder_gone ? IOStatus::PathNotFound(path) : status;
}

IOStatus RetryingFiles::NewDirectory(const std::string& /*path*/, const IOOptions& /*options*/,
                                     std::unique_ptr<rocksdb::FSDirectory>* folder,
                                     IODebugContext* /*debug*/) {
  *folder = std::make_unique<UnsyncedFolder>();
  return IOStatus::OK();
}

void RetryingFiles::set_retries(bool retries) {
  const absl::MutexLock lock(&mu_);
  has_stopped_retrying_ = !retries;
}

absl::Status RetryingFiles::fault() const {
  const absl::MutexLock lock(&mu_);
  return waiting_ > 0 ? WithCode(fault_, absl::StatusCode::kUnavailable) : absl::OkStatus();
}

IOStatus RetryingFiles::Retry(absl::FunctionRef<absl::Status()> write) {
  absl::Status status = write();
  if (status.ok()) return IOStatus::OK();
  const absl::MutexLock lock(&mu_);
  ++waiting_;
  while (!status.ok()) {
    fault_ = status;
    if (mu_.AwaitWithTimeout(absl::Condition(&has_stopped_retrying_), kPauseAfterFailedWrite))
      break;
    mu_.Unlock();
    status = write();
    mu_.Lock();
  }
  --waiting_;
  return status.ok() ? IOStatus::OK() : IOStatus::IOError(std::string(status.message()));
}

}  // namespace paramd::server
