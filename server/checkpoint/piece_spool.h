#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/base/file.h"
#include "server/checkpoint/snapshot.h"

namespace paramd::server {

// The pieces of a snapshot in memory or in a temporary file, to be read later and at any pace. Once
// it is filled, it is thread-safe.
class PieceSpool {
 public:
  // Goes through them in their order. Not thread-safe.
  class Reader {
   public:
    explicit Reader(const PieceSpool& spool) : spool_(spool) {}

    bool done() const { return next_ == spool_.end_; }
    // It lasts until the next call.
    absl::StatusOr<const Snapshot::Piece*> Next();

   private:
    const PieceSpool& spool_;
    int64_t next_ = 0;
    Snapshot::Piece piece_;
  };

  // The file must be empty. If it is null, they stay in memory.
  explicit PieceSpool(std::unique_ptr<OpenFile> file) : file_(std::move(file)) {}

  Task<absl::Status> Fill(Snapshot& snapshot, BulkWork& work);

  // By store of the snapshot.
  const std::vector<int64_t>& rows() const { return rows_; }
  const std::vector<int64_t>& deleted() const { return deleted_; }

 private:
  absl::Status Append(const Snapshot::Piece& piece);
  // Moves `offset` to the next.
  absl::Status Read(int64_t& offset, Snapshot::Piece& piece) const;

  std::unique_ptr<OpenFile> file_;
  std::vector<Snapshot::Piece> in_memory_;
  // In bytes of the file, or else in pieces.
  int64_t end_ = 0;
  std::vector<int64_t> rows_;
  std::vector<int64_t> deleted_;
};

// Refuses to write so many more bytes if that would fill the file's disk, since the logs on it
// would fail too.
absl::Status CheckRoomFor(int64_t bytes, const OpenFile& file);

}  // namespace paramd::server
