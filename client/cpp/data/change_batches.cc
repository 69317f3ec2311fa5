#include "client/cpp/data/change_batches.h"

#include <cstring>
#include <span>
#include <utility>

#include "client/cpp/data/stored_scan.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

constexpr int64_t kBytesInChange = 4 * kChunkBytes;

absl::Status Misfit(const std::string& name) {
  return absl::InternalError("a shard sent changes that do not fit " + Quote(name));
}

ChangedTensor WithoutBytes(const v1::TensorSpec& spec) {
  return {{spec.shape().begin(), spec.shape().end()}, DtypeOf(spec).name, {}};
}

}  // namespace

ChangeBatches::ChangeBatches(const std::shared_ptr<const Cluster>& cluster,
                             std::unique_ptr<ChangeCall> call)
    : call_(std::move(call)), layout_(opened().layout()), scan_(cluster, opened().id()) {
  for (const int tensor : opened().tensors())
    missing_ += WordCount(layout_.spec().tensors().at(tensor));
  for (const int64_t count : opened().rows()) missing_ += count;
  for (const int64_t count : opened().deleted()) missing_ += count;
}

absl::StatusOr<int64_t> ChangeBatches::TakePiece(const v1::Tensor& piece, Change& change) {
  PARAMD_ASSIGN_OR_RETURN(const int index, layout_.FindTensor(piece.name()));
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(piece.type()));
  const v1::TensorSpec& spec = layout_.spec().tensors(index);
  const int64_t words = WordCount(spec);
  const auto count = static_cast<int64_t>(piece.data().size() / ElementBytes(type));
  if (piece.offset() < 0 || piece.offset() > words - count) return Misfit(piece.name());
  if (count == 0) return 0;

  const auto [entry, is_new] = gathering_.try_emplace(piece.name());
  ChangedTensor& tensor = entry->second.tensor;
  if (is_new) {
    tensor = WithoutBytes(spec);
    tensor.bytes.resize(words * sizeof(float));
  }
  const std::span all(reinterpret_cast<float*>(tensor.bytes.data()), words);
  DecodeElements(piece.data().data(), type, all.subspan(piece.offset(), count));
  missing_ -= count;
  entry->second.words += count;
  if (entry->second.words < words) return 0;

  // A buffer's last word may be padded.
  tensor.bytes.resize(ElementCount(tensor.shape) * DtypeOf(spec).bytes);
  change.dense[piece.name()] = std::move(tensor);
  gathering_.erase(entry);
  return words * int64_t{sizeof(float)};
}

absl::StatusOr<int64_t> ChangeBatches::TakeRows(const v1::Rows& rows, Change& change) {
  PARAMD_ASSIGN_OR_RETURN(const int index, layout_.FindTable(rows.table()));
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(rows.type()));
  const size_t count = rows.ids().size() / sizeof(int64_t);
  const size_t elements = count * layout_.spec().tables(index).dim();
  if (rows.data().size() != elements * ElementBytes(type)) return Misfit(rows.table());
  if (count == 0) return 0;

  RowBatch& batch = change.rows[rows.table()];
  AppendItems(rows.ids(), batch.ids);
  batch.values.resize(batch.values.size() + elements);
  DecodeElements(rows.data().data(), type, std::span(batch.values).last(elements));
  missing_ -= static_cast<int64_t>(count);
  return static_cast<int64_t>(rows.ids().size() + elements * sizeof(float));
}

absl::StatusOr<int64_t> ChangeBatches::Take(const v1::ReadChangesResponse& response,
                                            Change& change) {
  int64_t bytes = 0;
  for (const v1::Tensor& piece : response.weights().dense()) {
    PARAMD_ASSIGN_OR_RETURN(const int64_t added, TakePiece(piece, change));
    bytes += added;
  }
  for (const v1::Rows& rows : response.weights().sparse()) {
    PARAMD_ASSIGN_OR_RETURN(const int64_t added, TakeRows(rows, change));
    bytes += added;
  }
  for (const v1::Rows& rows : response.deleted()) {
    if (rows.ids().empty()) continue;
    AppendItems(rows.ids(), change.deleted[rows.table()]);
    missing_ -= static_cast<int64_t>(rows.ids().size() / sizeof(int64_t));
    bytes += std::ssize(rows.ids());
  }
  return bytes;
}

absl::Status ChangeBatches::Complete(Change& change) const {
  if (missing_ != 0 || !gathering_.empty()) {
    return absl::InternalError(
        "the shards sent other changes than they had announced; does each address lead to its own "
        "shard?");
  }
  // No shard has a piece of a tensor without elements.
  for (const int tensor : opened().tensors()) {
    const v1::TensorSpec& spec = layout_.spec().tensors(tensor);
    if (WordCount(spec) == 0) change.dense[spec.name()] = WithoutBytes(spec);
  }
  change.complete = true;
  return absl::OkStatus();
}

absl::StatusOr<Change> ChangeBatches::Next() {
  Change change;
  change.step = opened().step();
  for (int64_t bytes = 0; bytes < kBytesInChange;) {
    PARAMD_ASSIGN_OR_RETURN(const v1::ReadChangesResponse* response, scan_.Next());
    if (response == nullptr) {
      PARAMD_RETURN_IF_ERROR(Complete(change));
      break;
    }
    PARAMD_ASSIGN_OR_RETURN(const int64_t added, Take(*response, change));
    bytes += added;
  }
  return change;
}

}  // namespace paramd::client
