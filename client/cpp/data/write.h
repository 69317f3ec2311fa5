#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/chunk_cutter.h"
#include "client/cpp/session/session.h"

// The client's side of the Write protocol in service.proto.
namespace paramd::client {

struct WriteSpec {
  // Only its `kind` is set, and for an edit or a load its tensors.
  v1::WriteHeader header;
  const std::vector<DenseIn>& dense;
  const std::vector<RowsIn>& sparse;
  const std::vector<DenseOut>& out;
  ReadOptions read = {};
  // What the arrays fit. By default the session's.
  std::shared_ptr<const JobLayout> layout = nullptr;
  // The rows of an edit or a load, which need not have the table's width.
  std::span<const Payload::Sparse> routed_rows = {};
  // Rows to read after the write.
  std::span<const RowsOut> lookup = {};
};

// `turn` is from the session's `writes`.
absl::StatusOr<v1::WriteResult> Write(Session& session, const TurnQueue::Turn& turn,
                                      const WriteSpec& spec);
// Rows go first, since the job starts once it has the values of its tensors.
absl::Status SendInitialRows(Session& session, const RowsIn& rows);
// Of the latest write, for the holder of the turn.
absl::StatusOr<bool> WasApplied(Session& session);
absl::StatusOr<std::optional<v1::WriteResult>> ResolveLatestWrite(Session& session);

}  // namespace paramd::client
