#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rocksdb/file_system.h"

namespace paramd::server {

// The machine's files as RocksDB sees them. It takes a failed write for the end of the database, so
// here a write waits and tries again, as until a full disk has room. Nothing is synced, since no
// row has to outlast the process. Thread-safe.
class RetryingFiles final : public rocksdb::FileSystemWrapper {
 public:
  RetryingFiles() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  const char* Name() const override { return "RetryingFiles"; }
  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override;
  rocksdb::IOStatus NewDirectory(const std::string& path, const rocksdb::IOOptions& options,
                                 std::unique_ptr<rocksdb::FSDirectory>* folder,
                                 rocksdb::IODebugContext* debug) override;

  // While a database is opened or closed, writes must fail instead.
  void set_retries(bool retries);
  // Why some write waits, or OK.
  absl::Status fault() const;

  // A compaction's output must not hold on to a full disk, so its writes fail instead. These are
  // for its thread. `bytes` is about what it will write.
  static void BeginCompaction(int64_t bytes);
  static void EndCompaction();
  // Whether this thread's last compaction has failed in that way.
  static bool HasGivenUpCompaction();
  // Why the last compaction had to be given up, or OK.
  absl::Status compaction_fault() const;

  // For its files.
  rocksdb::IOStatus GiveUpCompaction(const absl::Status& cause);
  rocksdb::IOStatus Retry(absl::FunctionRef<absl::Status()> write);

 private:
  rocksdb::IOStatus NewOutputOfCompaction(const std::string& path,
                                          std::unique_ptr<rocksdb::FSWritableFile>* file);
  mutable absl::Mutex mu_;
  bool has_stopped_retrying_ ABSL_GUARDED_BY(mu_) = true;
  int waiting_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status fault_ ABSL_GUARDED_BY(mu_);
  absl::Status compaction_fault_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
