#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/base/file.h"
#include "server/checkpoint/snapshot.h"

namespace paramd::server {

// The pieces of a snapshot in a temporary file, to be read later and at any pace. Once it is
// filled, it is thread-safe.
class PieceSpool {
 public:
  // The file must be empty.
  explicit PieceSpool(std::unique_ptr<OpenFile> file) : file_(std::move(file)) {}

  Task<absl::Status> Fill(Snapshot& snapshot, BulkWork& work);

  // By store of the snapshot.
  const std::vector<int64_t>& rows() const { return rows_; }
  const std::vector<int64_t>& deleted() const { return deleted_; }
  int64_t end() const { return end_; }
  // Reads the piece at `offset`, which starts at 0, and moves that to the next.
  absl::Status Read(int64_t& offset, Snapshot::Piece& piece) const;

 private:
  absl::Status Append(const Snapshot::Piece& piece);

  std::unique_ptr<OpenFile> file_;
  int64_t end_ = 0;
  std::vector<int64_t> rows_;
  std::vector<int64_t> deleted_;
};

// Refuses to write so many more bytes if that would fill the file's disk, since the logs on it
// would fail too.
absl::Status CheckRoomFor(int64_t bytes, const OpenFile& file);

}  // namespace paramd::server
