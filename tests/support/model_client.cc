#include "tests/support/model_client.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "common/base/hash.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"

namespace paramd::server {
namespace {

// As in the real client.
constexpr absl::Duration kFirstRetryPause = absl::Milliseconds(5);
constexpr absl::Duration kLongestRetryPause = absl::Milliseconds(200);
constexpr absl::Duration kLongestRenewalInterval = absl::Seconds(1);
constexpr absl::Duration kCloseTimeout = absl::Seconds(2);

// One shard's stream of a write.
struct PartStream {
  PartStream(Dialer& dialer, const Route& route, v1::Chunk part, const Call& call,
             const Canceller& failure)
      : stream(dialer, route, "Write", call, failure), chunk(std::move(part)) {}

  // Reads up to the first answer of that kind, or with KIND_NOT_SET to the end.
  Task<absl::Status> ReadUntil(v1::WriteResponse::KindCase kind, v1::Chunk& weights) {
    while (true) {
      PARAMD_CO_ASSIGN_OR_RETURN(const bool has_more, co_await stream.Receive(response));
      if (!has_more) break;
      for (v1::Rows& rows : *response.mutable_weights()->mutable_sparse())
        rows.set_ids(wanted.ids());
      weights.MergeFrom(response.weights());
      if (kind != v1::WriteResponse::KIND_NOT_SET && response.kind_case() == kind) {
        co_return absl::OkStatus();
      }
    }
    if (kind == v1::WriteResponse::KIND_NOT_SET || !stream.status().ok()) co_return stream.status();
    co_return absl::InternalError("a shard has ended the write without its answer");
  }

  CallerStream stream;
  v1::Chunk chunk;
  // So few that they come in one piece.
  v1::Rows wanted;
  v1::WriteResponse response;
};

bool IsEmpty(const v1::Chunk& chunk) {
  return chunk.dense().empty() &&
         std::ranges::all_of(chunk.sparse(), [](const auto& rows) { return rows.ids().empty(); });
}

}  // namespace

void CutPart(const Values& values, const JobLayout& layout, int shard, v1::WriteHeader& header,
             v1::Chunk& chunk) {
  for (const auto& [name, elements] : values.dense) {
    header.add_tensors(name);
    const BlockMap& blocks = layout.blocks(layout.FindTensor(name).value());
    for (int64_t block = 0; block < blocks.LocalBlocks(shard); ++block) {
      v1::Tensor& piece = *chunk.add_dense();
      piece.set_name(name);
      piece.set_offset(blocks.GlobalOffset(shard, block * blocks.block_elements()));
      piece.set_data(&elements[piece.offset()], blocks.BlockSize(shard, block) * sizeof(float));
    }
  }
  for (const auto& [name, rows] : values.tables) {
    v1::Rows& piece = *chunk.add_sparse();
    piece.set_table(name);
    int64_t& count = (*header.mutable_row_counts())[name];
    for (const auto& [id, row] : rows) {
      if (ShardOfRow(id, layout.shard_count()) != shard) continue;
      ++count;
      piece.mutable_ids()->append(reinterpret_cast<const char*>(&id), sizeof(id));
      piece.mutable_data()->append(reinterpret_cast<const char*>(row.data()),
                                   row.size() * sizeof(float));
    }
  }
}

v1::JobSpec MakeSpec(const std::string& form,
                     const std::map<std::string, std::vector<int64_t>>& shapes) {
  v1::JobSpec spec = ReadJobForm(ParseConfigJson(form).value()).value();
  for (const auto& [name, shape] : shapes) {
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name(name);
    tensor.mutable_shape()->Add(shape.begin(), shape.end());
  }
  return spec;
}

Task<absl::Status> ModelClient::Retry(bool renews, Attempt attempt) const {
  const Call call = call_.Until(call_.executor().Now() + timeout_);
  for (absl::Duration pause = kFirstRetryPause;; pause = std::min(2 * pause, kLongestRetryPause)) {
    absl::Status status = call.interruption();
    if (status.ok() && renews && pause > kFirstRetryPause) status = co_await Renew(call);
    if (status.ok()) status = co_await attempt(call);
    if (!absl::IsUnavailable(status) && !absl::IsAborted(status)) co_return status;
    if (call.executor().Now() + 2 * pause >= call.deadline()) co_return status;
    PARAMD_CO_RETURN_IF_ERROR(co_await call.Sleep(pause));
  }
}

Task<absl::Status> ModelClient::AskOnce(int shard, std::string_view method, const Message& request,
                                        Message& response, const Call& call) const {
  CallerStream stream(dialer_, shard, method, call);
  stream.Post(request, /*is_last=*/true);
  response.Clear();
  const std::unique_ptr<Message> answer(response.New());
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(const bool has_more, co_await stream.Receive(*answer));
    if (!has_more) co_return stream.status();
    response.MergeFrom(*answer);
  }
}

Task<absl::Status> ModelClient::Ask(std::string_view method, const Message& request,
                                    Message& response) const {
  const auto attempt = [&](const Call& call) {
    return AskOnce(0, method, request, response, call);
  };
  co_return co_await Retry(/*renews=*/opened_.has_membership(), attempt);
}

Task<absl::Status> ModelClient::Read(int shard, std::string_view method, const Message& request,
                                     Message& response) const {
  const auto attempt = [&](const Call& call) {
    return AskOnce(shard, method, request, response, call);
  };
  co_return co_await Retry(/*renews=*/false, attempt);
}

Task<absl::Status> ModelClient::Open(const v1::OpenJobRequest& request) {
  v1::OpenJobResponse response;
  PARAMD_CO_RETURN_IF_ERROR(co_await Ask("OpenJob", request, response));
  opened_ = std::move(response);
  job_ = request.job();
  cursor_ = opened_.cursor();
  layout_.emplace(opened_.layout());
  seen_.set_position(cursor_.position());
  seen_.set_step(opened_.step());
  co_return absl::OkStatus();
}

Task<absl::Status> ModelClient::Renew(const Call& call) const {
  v1::RenewLeaseRequest request;
  request.set_job(job_);
  *request.mutable_cursor() = opened_.cursor();
  *request.mutable_membership() = opened_.membership();
  v1::RenewLeaseResponse response;
  co_return co_await AskOnce(0, "RenewLease", request, response, call);
}

Task<> ModelClient::KeepRenewing(const Call& call) const {
  const absl::Duration lease = absl::Seconds(opened_.membership().lease_seconds());
  while (true) {
    absl::Status status = co_await call.Sleep(std::min(lease / 4, kLongestRenewalInterval));
    if (!status.ok()) co_return;
    const Call limited = call.Until(call.executor().Now() + lease);
    status = co_await Renew(limited);
    if (absl::IsFailedPrecondition(status) || absl::IsNotFound(status)) co_return;
  }
}

Task<> ModelClient::Close() const {
  auto request = NewRequest<v1::CloseWorkerRequest>();
  request.set_worker_id(opened_.worker_id());
  v1::CloseWorkerResponse response;
  const Call call = call_.Until(call_.executor().Now() + kCloseTimeout);
  if (!call.interruption().ok()) co_return;
  (co_await AskOnce(0, "CloseWorker", request, response, call)).IgnoreError();
}

void ModelClient::Reach(const v1::Cursor& cursor) {
  cursor_.set_position(std::max(cursor_.position(), cursor.position()));
}

void ModelClient::LearnLayout(const v1::JobLayout& layout) { layout_.emplace(layout); }

void ModelClient::NoteResult(const v1::WriteResult& result) {
  is_in_doubt_ = false;
  result_ = result;
  Reach(result.cursor());
}

void ModelClient::NoteTold() {
  if (!result_ || !std::exchange(is_untold_push_, false)) return;
  const v1::WriteResult& result = *result_;
  const bool continues = !result.applied() && result.step() == seen_.step() &&
                         result.steps_lost() + result.pushes_lost() == 0;
  const bool accumulates = !result.applied() && !result.late();
  seen_.set_accumulated((continues ? seen_.accumulated() : 0) + (accumulates ? 1 : 0));
  seen_.set_position(result.cursor().position());
  seen_.set_step(result.step());
}

Task<absl::StatusOr<ModelClient::Written>> ModelClient::Write(const Values& values,
                                                              v1::WriteHeader header) {
  return Deliver(values, std::move(header), /*commits=*/true);
}

Task<absl::StatusOr<ModelClient::Written>> ModelClient::WriteAndLookUp(const Values& values,
                                                                       v1::WriteHeader header,
                                                                       RowsOn rows_on) {
  lookup_ = std::move(rows_on);
  absl::StatusOr<Written> written = co_await Write(values, std::move(header));
  lookup_ = nullptr;
  co_return written;
}

Task<absl::Status> ModelClient::Abandon(const Values& values) {
  const v1::WriteHeader push;
  co_return (co_await Deliver(values, push, /*commits=*/false)).status();
}

Task<absl::StatusOr<ModelClient::Written>> ModelClient::Deliver(const Values& values,
                                                                v1::WriteHeader header,
                                                                bool commits) {
  if (is_in_doubt_) PARAMD_CO_RETURN_IF_ERROR((co_await Resolve()).status());
  result_.reset();
  is_untold_push_ = !header.has_assign();
  header.MergeFrom(NewRequest<v1::WriteHeader>());
  header.mutable_id()->set_worker_id(opened_.worker_id());
  header.mutable_id()->set_sequence(++sequence_);
  *header.mutable_seen() = seen_;

  Written written;
  const auto attempt = [&](const Call& call) -> Task<absl::Status> {
    const auto try_once = [&] {
      if (header.attempt() != 0) header.set_attempt(Mix(header.attempt()));
      return TryWrite(values, header, commits, call, written.weights);
    };
    absl::Status status = co_await try_once();
    // A retry may have to wait for its own first try, and must hold no memory meanwhile.
    if (dialer_.node_count() == 1 || header.wait_for_memory()) co_return status;
    header.set_wait_for_memory(true);
    header.set_confirm(true);
    if (!absl::IsResourceExhausted(status)) co_return status;
    co_return co_await try_once();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await Retry(/*renews=*/true, attempt));
  NoteTold();
  written.result = result_.value_or(v1::WriteResult());
  co_return written;
}

Task<absl::Status> ModelClient::TryWrite(const Values& values, const v1::WriteHeader& header,
                                         bool commits, const Call& call, v1::Chunk& weights) {
  weights.Clear();
  // An error on any stream ends them all.
  const Canceller failure;
  const Call until_failure = call.Unless(failure);
  std::deque<PartStream> parts;
  v1::WriteRequest last;
  const Routes routes = dialer_.routes();
  // By stream: its shard, and its place among the shard's replicas.
  std::vector<std::pair<int, int>> copies;
  for (int shard = 0; shard < std::ssize(routes.replicas); ++shard) {
    for (int i = 0; i < std::ssize(routes.replicas[shard]); ++i) copies.emplace_back(shard, i);
  }
  for (const std::pair<int, int>& copy : copies) {
    const int shard = copy.first;
    const bool is_primary = copy.second == 0;
    v1::WriteRequest request;
    *request.mutable_header() = header;
    request.mutable_header()->set_view(routes.view);
    if (!is_primary) request.mutable_header()->clear_pull();
    v1::Chunk chunk;
    CutPart(values, *layout_, shard, *request.mutable_header(), chunk);
    if (shard > 0 && IsEmpty(chunk) && !header.has_pull() && !lookup_) continue;
    PartStream& part = parts.emplace_back(dialer_, routes.replicas[shard][copy.second],
                                          std::move(chunk), until_failure, failure);
    if (lookup_ && is_primary) {
      part.wanted = lookup_(shard);
      request.mutable_header()->mutable_lookup()->set_ids(std::ssize(part.wanted.ids()) / 8);
    }
    if (header.confirm()) {
      part.stream.Post(request, /*is_last=*/false);
      PARAMD_CO_RETURN_IF_ERROR(co_await part.ReadUntil(v1::WriteResponse::kReserved, weights));
      request.Clear();
    }
    *request.mutable_chunk() = std::move(part.chunk);
    if (lookup_ && is_primary) *request.add_lookup() = part.wanted;
    if (copies.size() == 1 && commits) {
      last = std::move(request);
    } else {
      part.stream.Post(request, /*is_last=*/parts.size() > 1);
    }
  }

  v1::Commit& commit = *last.mutable_commit();
  if (header.attempt() != 0) commit.set_receipts_to_come(static_cast<int>(parts.size()) - 1);
  for (size_t i = 1; i < parts.size() && header.attempt() == 0; ++i) {
    PARAMD_CO_RETURN_IF_ERROR(co_await parts[i].ReadUntil(v1::WriteResponse::kStaged, weights));
    *commit.add_receipts() = parts[i].response.staged();
  }
  if (!commits) co_return absl::OkStatus();
  is_in_doubt_ = !result_;
  parts[0].stream.Post(last, /*is_last=*/true);
  PARAMD_CO_RETURN_IF_ERROR(co_await parts[0].ReadUntil(v1::WriteResponse::kResult, weights));
  NoteResult(parts[0].response.result());
  for (PartStream& part : parts) {
    PARAMD_CO_RETURN_IF_ERROR(co_await part.ReadUntil(v1::WriteResponse::KIND_NOT_SET, weights));
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<std::optional<v1::WriteResult>>> ModelClient::Resolve() {
  if (is_in_doubt_) {
    auto request = NewRequest<v1::ResolveWriteRequest>();
    request.mutable_id()->set_worker_id(opened_.worker_id());
    request.mutable_id()->set_sequence(sequence_);
    *request.mutable_seen() = seen_;
    v1::ResolveWriteResponse response;
    PARAMD_CO_RETURN_IF_ERROR(co_await Ask("ResolveWrite", request, response));
    is_in_doubt_ = false;
    if (response.has_result()) NoteResult(response.result());
  }
  NoteTold();
  co_return result_;
}

}  // namespace paramd::server
