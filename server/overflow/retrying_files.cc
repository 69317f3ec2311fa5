#include "server/overflow/retrying_files.h"

#include <optional>
#include <utility>

#include "common/base/file.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

constexpr absl::Duration kPauseAfterFailedWrite = absl::Milliseconds(100);

// For the logs on the same disk.
constexpr int64_t kSpareBytes = int64_t{16} << 20;

// RocksDB tells a file system nothing of what a file is for.
struct Compaction {
  bool is_running = false;
  bool is_given_up = false;
  // Until its first file has been made.
  std::optional<int64_t> bytes;
};
thread_local Compaction compaction;

class AppendedFile final : public rocksdb::FSWritableFile {
 public:
  AppendedFile(RetryingFiles& files, File file, bool retries)
      : files_(files), file_(std::move(file)), retries_(retries) {}

  using FSWritableFile::Append;
  IOStatus Append(const rocksdb::Slice& data, const IOOptions& /*options*/,
                  IODebugContext* /*debug*/) override {
    const auto write = [&] { return file_->WriteAt(size_, data.data(), data.size()); };
    IOStatus status = retries_ ? files_.Retry(write) : files_.GiveUpCompaction(write());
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
  const bool retries_;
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
  if (compaction.is_running && path.ends_with(".sst")) return NewOutputOfCompaction(path, file);
  // No wait brings back a folder that has been removed.
  bool is_folder_gone = false;
  const IOStatus status = Retry([&] {
    absl::StatusOr<File> created = File::Create(path);
    is_folder_gone = absl::IsNotFound(created.status());
    if (!created.ok()) return is_folder_gone ? absl::OkStatus() : created.status();
    *file = std::make_unique<AppendedFile>(*this, *std::move(created), /*retries=*/true);
    return absl::OkStatus();
  });
  return is_folder_gone ? IOStatus::PathNotFound(path) : status;
}

IOStatus RetryingFiles::NewOutputOfCompaction(const std::string& path,
                                              std::unique_ptr<rocksdb::FSWritableFile>* file) {
  absl::StatusOr<File> created = File::Create(path);
  if (absl::IsNotFound(created.status())) return IOStatus::PathNotFound(path);
  if (!created.ok()) return GiveUpCompaction(created.status());
  if (const std::optional<int64_t> bytes = std::exchange(compaction.bytes, std::nullopt)) {
    if (const int64_t free = created->FreeDiskBytes(); *bytes > free - kSpareBytes) {
      RemoveFile(path).IgnoreError();
      return GiveUpCompaction(
          Exhausted("No space left to compact %s: that takes %s, and its disk has %s free",
                    QuotePath(Path(path).parent_path()), FormatBytes(*bytes + kSpareBytes),
                    FormatBytes(free)));
    }
    const absl::MutexLock lock(&mu_);
    compaction_fault_ = absl::OkStatus();
  }
  *file = std::make_unique<AppendedFile>(*this, *std::move(created), /*retries=*/false);
  return IOStatus::OK();
}

void RetryingFiles::BeginCompaction(int64_t bytes) {
  compaction = {.is_running = true, .bytes = bytes};
}
void RetryingFiles::EndCompaction() { compaction.is_running = false; }
bool RetryingFiles::HasGivenUpCompaction() { return compaction.is_given_up; }

IOStatus RetryingFiles::GiveUpCompaction(const absl::Status& cause) {
  if (cause.ok()) return IOStatus::OK();
  compaction.is_given_up = true;
  const absl::MutexLock lock(&mu_);
  compaction_fault_ = WithCode(cause, absl::StatusCode::kUnavailable);
  return IOStatus::IOError(std::string(cause.message()));
}

absl::Status RetryingFiles::compaction_fault() const {
  const absl::MutexLock lock(&mu_);
  return compaction_fault_;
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
