// Job::Edit and Job::AwaitPeers.

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/buffer_calls.h"
#include "client/cpp/buffer_words.h"
#include "client/cpp/changes.h"
#include "paramd/job.h"
#include "proto/limits.h"

namespace paramd {
namespace {

using client::Session;

// The arrays of one write of an edit.
class EditWrite {
 public:
  EditWrite(bool merges, int64_t base_step) {
    edit().set_merge(merges);
    header_.mutable_assign()->mutable_author()->set_base_step(base_step);
  }

  absl::Status Add(const DenseEdit& one, const JobLayout& layout) {
    const DenseIn& after = one.after;
    PARAMD_ASSIGN_OR_RETURN(const int tensor, layout.FindTensor(after.name));
    header_.add_tensors(after.name);
    edit().add_digests(client::Digest().Add(client::BytesIn(after)).value());
    dense_.push_back(after);
    if (layout.spec().tensors(tensor).buffer()) return absl::OkStatus();
    const DenseIn before{after.name, one.before};
    if (edit().merge()) dense_.push_back(before);
    return client::RouteDense(layout, before).status();
  }

  absl::Status Add(const RowsEdit& one, const JobLayout& layout) {
    const RowsIn& after = one.after;
    PARAMD_RETURN_IF_ERROR(
        client::RouteRows(layout, RowsIn{after.table, after.ids, one.before}).status());
    PARAMD_ASSIGN_OR_RETURN(const client::RowRoute route, client::RouteRows(layout, after));
    Rows& rows = rows_.emplace_back();
    const auto append = [&](std::span<const float> from, size_t position) {
      const std::span<const float> row = from.subspan(position * route.dim, route.dim);
      rows.values.insert(rows.values.end(), row.begin(), row.end());
    };
    for (const size_t position : client::LastOfEach(after.ids)) {
      rows.ids.push_back(after.ids[position]);
      append(after.values, position);
      if (edit().merge()) append(one.before, position);
    }
    rows.view = {after.table, rows.ids, rows.values};
    routed_.push_back(client::RouteAnyRows(rows.view, layout.shard_count()));
    return absl::OkStatus();
  }

  absl::StatusOr<v1::WriteResult> Send(Session& session, const client::TurnQueue::Turn& turn) {
    return client::WriteArrays(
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
  std::vector<client::Payload::Sparse> routed_;
};

}  // namespace

absl::Status Job::AwaitPeers() const {
  PARAMD_ASSIGN_OR_RETURN(auto request, session_->NewRequest<v1::AwaitPeersRequest>());
  if (!session_->is_sync) return absl::OkStatus();
  request.set_worker_id(session_->worker_id);
  v1::AwaitPeersResponse response;
  return session_->AskLeader("AwaitPeers", request, response, session_->step_timeout);
}

absl::StatusOr<bool> Job::Edit(const std::vector<DenseEdit>& dense,
                               const std::vector<RowsEdit>& sparse,
                               std::optional<int64_t> base_step) const {
  Session& session = *session_;
  std::vector<const std::string*> names;
  names.reserve(dense.size() + sparse.size());
  for (const DenseEdit& one : dense) names.push_back(&one.after.name);
  for (const RowsEdit& one : sparse) names.push_back(&one.after.table);
  if (names.empty()) return true;
  const int64_t base =
      base_step.value_or(std::min(dense.empty() ? kMaxStep : session.tensors_step.load(),
                                  sparse.empty() ? kMaxStep : session.rows_step.load()));
  const client::TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith(names));

  const auto send = [&](bool merges, const auto& is_wanted) -> absl::StatusOr<v1::WriteResult> {
    EditWrite write(merges, base);
    for (const DenseEdit& one : dense) {
      if (is_wanted(one.after.name)) PARAMD_RETURN_IF_ERROR(write.Add(one, *layout));
    }
    for (const RowsEdit& one : sparse) {
      if (is_wanted(one.after.table)) PARAMD_RETURN_IF_ERROR(write.Add(one, *layout));
    }
    return write.Send(session, turn);
  };
  // A worker whose last edit was stale has company, so this one is likely to be too.
  const bool merges = session.writes.edit_was_stale;
  PARAMD_ASSIGN_OR_RETURN(const v1::WriteResult result,
                          send(merges, [](const std::string& /*name*/) { return true; }));
  const absl::flat_hash_set<std::string> stale(result.stale().begin(), result.stale().end());
  session.writes.edit_was_stale = !stale.empty();
  if (!merges && !stale.empty()) {
    PARAMD_RETURN_IF_ERROR(
        send(true, [&](const std::string& name) { return stale.contains(name); }).status());
  }
  return stale.empty() && !result.passed_over();
}

}  // namespace paramd
