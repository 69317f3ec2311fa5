#include "server/order/whole_write.h"

#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "server/order/write_session.h"

namespace paramd::server {
namespace {

// Completes `header` with what the request carries, and takes the write up to its result.
template <class Request>
absl::StatusOr<v1::WriteResult> Write(Node& node, const Request& request, v1::WriteHeader header,
                                      const Call& call, const Call& patient,
                                      WriteSession& session) {
  if (const int shards = node.shard().resources().shard_count; shards > 1) {
    return Forbidden("the cluster has %d shards, so use Write, which reaches them all", shards);
  }
  header.set_job(request.job());
  *header.mutable_cursor() = request.cursor();
  *header.mutable_id() = request.id();
  absl::flat_hash_set<std::string> named;
  for (const v1::Tensor& piece : request.dense()) {
    if (named.insert(piece.name()).second) header.add_tensors(piece.name());
  }
  for (const v1::Rows& piece : request.sparse()) {
    (*header.mutable_row_counts())[piece.table()] +=
        static_cast<int64_t>(piece.ids().size() / sizeof(int64_t));
  }

  PARAMD_RETURN_IF_ERROR(session.Begin(std::move(header), call, nullptr));
  if (session.weights()) PARAMD_RETURN_IF_ERROR(session.weights()->CheckFitsOneReply());
  PARAMD_RETURN_IF_ERROR(session.Add(request.dense(), request.sparse(), patient));
  PARAMD_RETURN_IF_ERROR(session.Stage().status());
  PARAMD_RETURN_IF_ERROR(session.Commit(v1::Commit(), patient));
  return session.AwaitResult(patient);
}

}  // namespace

absl::Status PushWhole(Node& node, const v1::PushRequest& request, const Call& call,
                       const Call& patient, v1::PushResponse& response) {
  v1::WriteHeader header;
  *header.mutable_push() = request.options();
  *header.mutable_seen() = request.seen();
  if (request.has_pull()) *header.mutable_pull() = request.pull();
  WriteSession session(node.shard(), node.coordinator());
  PARAMD_ASSIGN_OR_RETURN(*response.mutable_result(),
                          Write(node, request, std::move(header), call, patient, session));
  if (session.weights()) session.weights()->Read(kMaxReplyBytes, *response.mutable_weights());
  return absl::OkStatus();
}

absl::Status AssignWhole(Node& node, const v1::AssignRequest& request, const Call& call,
                         v1::AssignResponse& response) {
  v1::WriteHeader header;
  *header.mutable_assign() = request.options();
  WriteSession session(node.shard(), node.coordinator());
  PARAMD_ASSIGN_OR_RETURN(*response.mutable_result(),
                          Write(node, request, std::move(header), call, call, session));
  return absl::OkStatus();
}

}  // namespace paramd::server
