#include "client/cpp/data/edit.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

#include "client/cpp/data/buffer_calls.h"
#include "client/cpp/data/buffer_words.h"
#include "client/cpp/data/changes.h"

namespace paramd::client {
namespace {

// The arrays of one write of an edit.
class EditWrite {
 public:
  EditWrite(bool merges, const v1::Author& author) {
    edit().set_merge(merges);
    *header_.mutable_assign()->mutable_author() = author;
  }

  absl::Status Add(const DenseEdit& one, const JobLayout& layout) {
    const DenseIn& after = one.after;
    PARAMD_ASSIGN_OR_RETURN(const int tensor, layout.FindTensor(after.name));
    header_.add_tensors(after.name);
    edit().add_digests(Digest().Add(BytesIn(after)).value());
    dense_.push_back(after);
    if (layout.spec().tensors(tensor).buffer()) return absl::OkStatus();
    const DenseIn before{after.name, one.before};
    if (edit().merge()) dense_.push_back(before);
    return RouteDense(layout, before).status();
  }

  absl::Status Add(const RowsEdit& one, const JobLayout& layout) {
    const RowsIn& after = one.after;
    PARAMD_RETURN_IF_ERROR(RouteRows(layout, RowsIn{after.table, after.ids, one.before}).status());
    PARAMD_ASSIGN_OR_RETURN(const RowRoute route, RouteRows(layout, after));
    Rows& rows = rows_.emplace_back();
    const auto append = [&](std::span<const float> from, size_t position) {
      const std::span<const float> row = from.subspan(position * route.dim, route.dim);
      rows.values.insert(rows.values.end(), row.begin(), row.end());
    };
    for (const size_t position : LastOfEach(after.ids)) {
      rows.ids.push_back(after.ids[position]);
      append(after.values, position);
      if (edit().merge()) append(one.before, position);
    }
    rows.view = {after.table, rows.ids, rows.values};
    routed_.push_back(RouteAnyRows(rows.view, layout.shard_count()));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::WriteResult> Send(Session& session, const TurnQueue::Turn& turn) {
    return WriteArrays(
        session, turn,
        {.header = header_, .dense = dense_, .sparse = {}, .out = {}, .routed_rows = routed_});
  }

 private:
  struct Rows {
    std::vector<int64_t> ids;
    std::vector<float> values;
    RowsIn view;
  };

  v1::Edit& edit() { return *header_.mutable_assign()->mutable_edit(); }

  v1::WriteHeader header_;
  std::vector<DenseIn> dense_;
  std::deque<Rows> rows_;
  std::vector<Payload::Sparse> routed_;
};

// With the positions of the oldest reads that the edit builds on.
absl::StatusOr<v1::Author> AuthorOf(const std::vector<DenseEdit>& dense,
                                    const std::vector<RowsEdit>& sparse,
                                    std::optional<int64_t> base_step, const ReadLog& reads,
                                    const JobLayout& layout) {
  constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  int64_t weights = kNone;
  int64_t buffers = kNone;
  int64_t rows = kNone;
  for (const DenseEdit& one : dense) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor, layout.FindTensor(one.after.name));
    int64_t& oldest = layout.spec().tensors(tensor).buffer() ? buffers : weights;
    oldest = std::min(oldest, reads.PositionOfTensor(one.after.name, base_step));
  }
  for (const RowsEdit& one : sparse) {
    rows = std::min(rows, reads.PositionOfRows(one.after.table, one.after.ids, base_step));
  }
  v1::Author author;
  // A buffer need not have been read.
  author.set_base_position(weights != kNone ? weights : buffers);
  author.set_rows_base_position(rows);
  return author;
}

}  // namespace

absl::StatusOr<bool> Edit(Session& session, const std::vector<DenseEdit>& dense,
                          const std::vector<RowsEdit>& sparse, std::optional<int64_t> base_step) {
  std::vector<const std::string*> names;
  names.reserve(dense.size() + sparse.size());
  for (const DenseEdit& one : dense) names.push_back(&one.after.name);
  for (const RowsEdit& one : sparse) names.push_back(&one.after.table);
  if (names.empty()) return true;
  if (base_step.value_or(0) < 0)
    return Invalid("a step is at least 0, but got %d", base_step.value_or(0));
  const TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith(names));
  PARAMD_ASSIGN_OR_RETURN(const v1::Author author,
                          AuthorOf(dense, sparse, base_step, session.reads, *layout));

  // A worker whose last edit was stale has company, so this one is likely to be too.
  for (bool merges = session.writes.edit_was_stale;; merges = true) {
    EditWrite write(merges, author);
    for (const DenseEdit& one : dense) PARAMD_RETURN_IF_ERROR(write.Add(one, *layout));
    for (const RowsEdit& one : sparse) PARAMD_RETURN_IF_ERROR(write.Add(one, *layout));
    PARAMD_ASSIGN_OR_RETURN(const v1::WriteResult result, write.Send(session, turn));
    session.writes.edit_was_stale = !result.stale().empty();
    if (merges || result.stale().empty()) return result.stale().empty() && !result.skipped();
  }
}

}  // namespace paramd::client
