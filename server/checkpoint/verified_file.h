#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/base/bulk_work.h"

namespace paramd::server {

// A checkpoint's file, every read of which is checked. Its manifest has one checksum for all of it,
// so the pass that checks that one also notes a checksum for each block. Thread-safe.
class VerifiedFile {
 public:
  using BlockSums = std::shared_ptr<const std::vector<uint64_t>>;

  // Reads the whole file, unless `sums` come from an earlier opening with the same `expected`.
  // Anything that is wrong is DATA_LOSS.
  static Task<absl::StatusOr<VerifiedFile>> Open(std::shared_ptr<const OpenFile> file,
                                                 const v1::CheckpointFile& expected, BlockSums sums,
                                                 BulkWork& work);

  absl::Status ReadAt(int64_t offset, void* to, size_t bytes) const;
  const Path& path() const { return file_->path(); }
  int64_t size() const { return size_; }
  const OpenFile& unverified() const { return *file_; }
  const BlockSums& sums() const { return sums_; }

 private:
  VerifiedFile(std::shared_ptr<const OpenFile> file, int64_t size, BlockSums sums)
      : file_(std::move(file)), size_(size), sums_(std::move(sums)) {}

  // From the start of a block to the end of one, or of the file.
  absl::Status ReadBlocks(int64_t offset, char* to, int64_t bytes) const;

  std::shared_ptr<const OpenFile> file_;
  int64_t size_;
  BlockSums sums_;
};

}  // namespace paramd::server
