#include "client/cpp/data/buffer_calls.h"

#include <algorithm>
#include <memory>
#include <string>

#include "client/cpp/data/buffer_words.h"
#include "client/cpp/data/messages.h"
#include "client/cpp/data/reads.h"
#include "client/cpp/data/routing.h"

namespace paramd::client {
namespace {

using SharedLayout = std::shared_ptr<const JobLayout>;
using Names = std::vector<const std::string*>;

// Whether a call that used `layout` may have been refused only because of that.
bool WasOutOfDate(Session& session, const JobLayout& layout, const Names& names,
                  const absl::Status& refusal) {
  if (!absl::IsInvalidArgument(refusal) && !absl::IsFailedPrecondition(refusal)) return false;
  TensorSpecs buffers;
  for (const std::string* name : names) {
    if (!layout.Has(*name)) continue;
    const absl::StatusOr<int> index = layout.FindTensor(*name);
    if (index.ok() && layout.spec().tensors(*index).buffer()) {
      *buffers.Add() = layout.spec().tensors(*index);
    }
  }
  if (buffers.empty() || !session.Refresh().ok()) return false;
  const absl::StatusOr<SharedLayout> present = session.LayoutWith({});
  if (!present.ok()) return false;
  // A buffer may have got its old form back meanwhile.
  const bool is_revised = (*present)->message().revision() != layout.message().revision();
  return (is_revised && absl::IsFailedPrecondition(refusal)) ||
         !(*present)->CheckBuffers(buffers).ok();
}

// Calls attempt(layout). `is_undone` says whether a try that failed is sure to have changed
// nothing.
template <class Result, class Attempt, class IsUndone>
absl::StatusOr<Result> WithPresentLayout(Session& session, const Names& names,
                                         const Attempt& attempt, const IsUndone& is_undone) {
  const absl::Time deadline = session.cluster->Deadline();
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const SharedLayout layout, session.LayoutWith(names));
    absl::StatusOr<Result> result = attempt(layout);
    if (result.ok() || !WasOutOfDate(session, *layout, names, result.status())) return result;
    if (!is_undone()) {
      return Restated(
          result.status(), absl::StatusCode::kUnavailable,
          absl::StrFormat(
              "%s; an earlier try of the write may have been applied, which resolve tells",
              result.status().message()));
    }
    if (absl::Now() > deadline) return result;
  }
}

// `prepare` may change the header and the layout of each try.
template <class Prepare>
absl::StatusOr<v1::WriteResult> WriteWords(Session& session, const TurnQueue::Turn& turn,
                                           const WriteSpec& spec, const Prepare& prepare) {
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  const int64_t sequence = session.writes.sequence;
  const auto attempt = [&](SharedLayout layout) -> absl::StatusOr<v1::WriteResult> {
    v1::WriteHeader header = spec.header;
    PARAMD_RETURN_IF_ERROR(prepare(header, layout));
    PARAMD_ASSIGN_OR_RETURN(const BufferWords words,
                            BufferWords::Of(*layout, spec.dense, spec.out, header.has_push()));
    if (header.has_assign()) *header.mutable_assign()->mutable_buffers() = words.written();
    WriteSpec in_words{std::move(header), words.in(), spec.sparse, words.out(), spec.read};
    in_words.layout = std::move(layout);
    in_words.routed_rows = spec.routed_rows;
    in_words.lookup = spec.lookup;
    PARAMD_ASSIGN_OR_RETURN(v1::WriteResult result, Write(session, turn, in_words));
    PARAMD_RETURN_IF_ERROR(words.Deliver());
    return result;
  };
  const auto is_undone = [&] {
    return session.writes.sequence == sequence || !WasApplied(session).value_or(true);
  };
  return WithPresentLayout<v1::WriteResult>(
      session, NamesIn(spec.dense, spec.sparse, spec.out, spec.lookup), attempt, is_undone);
}

}  // namespace

absl::StatusOr<int64_t> PullArrays(Session& session, const std::vector<DenseOut>& out,
                                   ReadOptions options) {
  const std::vector<DenseIn> none;
  const auto attempt = [&](const SharedLayout& layout) -> absl::StatusOr<int64_t> {
    PARAMD_ASSIGN_OR_RETURN(const BufferWords words, BufferWords::Of(*layout, none, out));
    PARAMD_ASSIGN_OR_RETURN(const int64_t step, Pull(session, *layout, words.out(), options));
    PARAMD_RETURN_IF_ERROR(words.Deliver());
    return step;
  };
  return WithPresentLayout<int64_t>(session, NamesIn(out), attempt, [] { return true; });
}

absl::StatusOr<v1::WriteResult> WriteArrays(Session& session, const TurnQueue::Turn& turn,
                                            const WriteSpec& spec) {
  const auto as_given = [](v1::WriteHeader& /*header*/, SharedLayout& /*layout*/) {
    return absl::OkStatus();
  };
  return WriteWords(session, turn, spec, as_given);
}

absl::Status AssignDeclared(Session& session, const std::vector<NewTensor>& tensors, bool initial) {
  std::vector<DenseIn> dense;
  dense.reserve(tensors.size());
  TensorSpecs buffers;
  for (const NewTensor& tensor : tensors) {
    dense.push_back({tensor.name, tensor.values, tensor.shape, tensor.typed});
    if (tensor.buffer) *buffers.Add() = SpecOf(tensor);
  }
  bool declares = false;
  const auto prepare = [&](v1::WriteHeader& header, SharedLayout& layout) {
    declares = !layout->CheckBuffers(buffers).ok();
    if (!declares) return absl::OkStatus();
    header.mutable_assign()->set_declare(true);
    PARAMD_ASSIGN_OR_RETURN(v1::JobLayout next, layout->Redeclared(buffers));
    layout = std::make_shared<JobLayout>(std::move(next));
    return absl::OkStatus();
  };
  v1::WriteHeader header;
  header.mutable_assign()->set_initial(initial);
  PARAMD_RETURN_IF_ERROR(
      WriteWords(session, session.writes.turns.Take(), {header, dense, {}, {}}, prepare).status());
  return declares ? session.Refresh().status() : absl::OkStatus();
}

}  // namespace paramd::client
