#include "server/step/step_log.h"

#include <algorithm>
#include <utility>

#include "proto/chunk_codec.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "server/storage/host_copies.h"

namespace paramd::server {
namespace {

constexpr int64_t kLongSegmentBytes = int64_t{1} << 30;
constexpr int64_t kLongSegmentModels = 4;

v1::WriteHeader HeaderOf(const StagedPart& part, const v1::JobSpec& spec, bool is_push) {
  v1::WriteHeader header;
  if (!is_push) {
    header.mutable_assign()->set_initial(part.initial());
    header.mutable_assign()->set_more(true);
    header.mutable_assign()->set_delete_rows(part.deletes_rows());
  }
  for (const StagedPart::Dense& dense : part.dense()) {
    header.add_tensors(spec.tensors(dense.tensor).name());
  }
  for (const StagedPart::Sparse& sparse : part.sparse()) {
    (*header.mutable_row_counts())[spec.tables(sparse.table).name()] = sparse.declared;
  }
  return header;
}

}  // namespace

StepLog::StepLog(const LogPlace& place, const ShardResources& resources, Report report)
    : resources_(resources),
      writer_(place, [this, report = std::move(report)](const absl::StatusOr<int64_t>& synced) {
        if (!synced.ok()) return report(synced.status());
        peer::Notice::Durable durable;
        durable.set_position(*synced);
        durable.set_wants_checkpoint(is_long_);
        report(durable);
      }) {}

absl::Status StepLog::Begin(const peer::Record& record, const StagedPart* part,
                            const Model& model) {
  const peer::Commit::Action action = record.commit().action();
  peer::LogFrame frame;
  *frame.mutable_begin()->mutable_record() = record;
  if (part == nullptr || action == peer::Commit::ACTION_UNSPECIFIED) return writer_.Append(frame);
  *frame.mutable_begin()->mutable_part() =
      HeaderOf(*part, model.layout.spec(), action == peer::Commit::ACTION_FOLD);
  PARAMD_RETURN_IF_ERROR(writer_.Append(frame));
  return AppendValues(*part, model);
}

absl::Status StepLog::AppendValues(const StagedPart& part, const Model& model) {
  const v1::JobSpec& spec = model.layout.spec();
  v1::Chunk& chunk = *values_.mutable_chunk();
  size_t bytes = 0;
  const auto flush = [&] {
    absl::Status status = std::exchange(bytes, 0) > 0 ? writer_.Append(values_) : absl::OkStatus();
    chunk.Clear();
    return status;
  };
  const auto fill = [&](std::string& data, const float* from, size_t floats,
                        const std::string& name) {
    data.resize(floats * sizeof(float));
    CopyToHost(resources_.backend, {from, floats}, data.data());
    bytes += data.size() + name.size() + kPieceOverheadBytes;
    return bytes < kChunkBytes ? absl::OkStatus() : flush();
  };

  for (const StagedPart::Dense& dense : part.dense()) {
    const DenseTensor& tensor = *model.tensors[dense.tensor];
    for (int64_t block = 0; block < tensor.block_count(); ++block) {
      const int64_t start = tensor.BlockStart(block);
      v1::Tensor& piece = *chunk.add_dense();
      piece.set_name(spec.tensors(dense.tensor).name());
      piece.set_offset(tensor.geometry().blocks.GlobalOffset(resources_.shard, start));
      PARAMD_RETURN_IF_ERROR(
          fill(*piece.mutable_data(), dense.values + start, tensor.BlockSize(block), piece.name()));
    }
  }
  for (const StagedPart::Sparse& sparse : part.sparse()) {
    const size_t dim = part.deletes_rows() ? 0 : model.tables[sparse.table]->dim();
    const size_t most = kChunkBytes / (dim * sizeof(float) + sizeof(int64_t)) + 1;
    for (size_t first = 0; first < sparse.ids.size(); first += most) {
      const size_t count = std::min(most, sparse.ids.size() - first);
      v1::Rows& piece = *chunk.add_sparse();
      piece.set_table(spec.tables(sparse.table).name());
      piece.set_ids(&sparse.ids[first], count * sizeof(int64_t));
      bytes += piece.ids().size();
      PARAMD_RETURN_IF_ERROR(
          fill(*piece.mutable_data(), sparse.values + first * dim, count * dim, piece.table()));
    }
  }
  return flush();
}

absl::Status StepLog::End(int64_t position, const std::vector<peer::Sums>& totals,
                          const Model& model) {
  peer::LogFrame frame;
  frame.mutable_end()->mutable_totals()->Add(totals.begin(), totals.end());
  PARAMD_RETURN_IF_ERROR(writer_.Append(frame));
  // The model is measured only when that could matter.
  if (writer_.segment_bytes() > std::max(long_bytes_, kLongSegmentBytes)) {
    long_bytes_ = kLongSegmentModels * model.MemoryBytes();
  }
  is_long_ = writer_.segment_bytes() > std::max(long_bytes_, kLongSegmentBytes);
  writer_.Complete(position);
  return absl::OkStatus();
}

}  // namespace paramd::server
