#include "server/shard/reads.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"
#include "common/wire/compression.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxVarintBytes = 10;

// Drops the ids whose rows have gone since they were listed.
absl::Status ReadPresentRows(const RowTable& table, bool average, ElementType type,
                             std::vector<int64_t>& ids, std::string& data) {
  const size_t row_bytes = table.dim() * ElementBytes(type);
  data.resize(ids.size() * row_bytes);
  PARAMD_ASSIGN_OR_RETURN(std::vector<uint32_t> gone,
                          table.Lookup(ids, average, type, data.data(), /*keeps=*/false));
  std::sort(gone.rbegin(), gone.rend());
  for (const uint32_t position : gone) {
    ids[position] = ids.back();
    ids.pop_back();
    std::memmove(&data[position * row_bytes], &data[ids.size() * row_bytes], row_bytes);
  }
  data.resize(ids.size() * row_bytes);
  return absl::OkStatus();
}

// Where an element is not one word, a block may end within one, so shard 0 counts them all.
int64_t LocalParameters(const v1::TensorSpec& spec, const DenseTensor::Geometry& geometry) {
  if (DtypeOf(spec).bytes == sizeof(float)) return geometry.local_elements;
  return geometry.shard == 0 ? ElementCount(ShapeOf(spec)) : 0;
}

}  // namespace

absl::StatusOr<WeightReader> WeightReader::Open(const v1::Selection& selection,
                                                std::shared_ptr<const Model> model,
                                                MemoryPool* memory) {
  WeightReader reader;
  reader.memory_ = memory;
  reader.average_ = selection.average();
  if (reader.average_) PARAMD_RETURN_IF_ERROR(model->config.CheckHasAverage());
  PARAMD_ASSIGN_OR_RETURN(reader.type_, ElementTypeOf(selection.type()));
  PARAMD_RETURN_IF_ERROR(model->layout.CheckBuffers(selection.buffers()));
  absl::flat_hash_set<int> seen;
  for (const std::string& name : selection.names()) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor, model->FindReadyTensor(name));
    if (seen.insert(tensor).second) reader.tensors_.push_back(tensor);
  }
  if (selection.names().empty()) {
    for (size_t i = 0; i < model->tensors.size(); ++i) {
      if (model->tensors[i]->has_values()) reader.tensors_.push_back(static_cast<int>(i));
    }
  }
  reader.model_ = std::move(model);
  if (selection.has_compressed())
    PARAMD_RETURN_IF_ERROR(reader.SetCompression(selection.compressed()));
  return reader;
}

absl::Status WeightReader::SetCompression(const v1::CompressedPull& pull) {
  if (average_) return Invalid("averages cannot be pulled compressed");
  PARAMD_RETURN_IF_ERROR(Within("the pull's codec", CheckCodec(pull.codec())));
  compressed_ = pull;
  type_ = ElementType::kFloat32;
  int blocks = 0;
  for (const int tensor : tensors_) {
    if (IsCompressed(tensor)) blocks += static_cast<int>(model_->tensors[tensor]->block_count());
  }
  if (!pull.versions().empty() && pull.versions_size() != blocks) {
    return Invalid("the pull has %s, but this shard has %s of its trained tensors",
                   Count(pull.versions_size(), "version"), Count(blocks, "block"));
  }
  compressed_->mutable_versions()->Resize(blocks, 0);
  return absl::OkStatus();
}

bool WeightReader::IsCompressed(int tensor) const {
  return compressed_ && model_->tensors[tensor]->block_count() > 0 &&
         !model_->layout.spec().tensors(tensor).buffer();
}

ElementType WeightReader::TypeOf(int tensor) const {
  return model_->layout.spec().tensors(tensor).buffer() ? ElementType::kFloat32 : type_;
}

size_t WeightReader::PieceOverhead(int tensor) const {
  const v1::TensorSpec& spec = model_->layout.spec().tensors(tensor);
  return kPieceOverheadBytes + spec.name().size() + spec.dtype().size() +
         spec.shape().size() * kMaxVarintBytes;
}

absl::Status WeightReader::CheckFitsOneReply() const {
  size_t bytes = 0;
  for (const int index : tensors_) {
    const DenseTensor& tensor = *model_->tensors[index];
    bytes += tensor.geometry().local_elements * ElementBytes(TypeOf(index)) +
             std::max<int64_t>(tensor.block_count(), 1) * PieceOverhead(index);
  }
  // A write's result, with a rate for each group, shares the reply.
  for (const GroupConfig& group : model_->config.groups) {
    bytes += group.name.size() + kPieceOverheadBytes;
  }
  if (bytes <= kMaxReplyBytes) return absl::OkStatus();
  return Exhausted("the weights take %d bytes, but a unary reply holds %d; use PullStream or Write",
                   bytes, kMaxReplyBytes);
}

void WeightReader::Read(size_t max_bytes, TensorList& pieces) {
  pieces.Clear();
  ReadPieces(max_bytes, [&](const v1::Tensor& piece, size_t bytes) {
    std::string& data = *(*pieces.Add() = piece).mutable_data();
    data.resize(bytes);
    return data.data();
  });
}

void WeightReader::Read(size_t max_bytes, MessageWriter& chunk) {
  ReadPieces(max_bytes, [&](const v1::Tensor& piece, size_t bytes) {
    return chunk.AddPiece(v1::Chunk::kDenseFieldNumber, piece, bytes);
  });
}

void WeightReader::ReadChange(AddPiece add) {
  const int index = tensors_[next_];
  const DenseTensor& tensor = *model_->tensors[index];
  const int64_t block = next_block_++;
  if (next_block_ == tensor.block_count()) {
    ++next_;
    next_block_ = 0;
  }
  const uint64_t version = compressed_->versions(next_version_++);
  if (version == kSkippedVersion) return;

  const DenseTensor::Geometry& geometry = tensor.geometry();
  v1::Tensor piece;
  piece.set_name(model_->layout.spec().tensors(index).name());
  piece.set_offset(geometry.blocks.GlobalOffset(geometry.shard, tensor.BlockStart(block)));
  piece.set_type(v1::DATA_TYPE_FLOAT32);
  const size_t exact_bytes = tensor.BlockSize(block) * sizeof(float);
  if (memory_ == nullptr) return tensor.Read(block, false, type_, add(piece, exact_bytes));

  std::vector<float> weights;
  const PulledCopies::Answer answer =
      tensor.ReadChange(block, {*compressed_, version, *memory_}, weights);
  piece.set_version(answer.version);
  if (answer.change.empty()) {
    std::memcpy(add(piece, exact_bytes), weights.data(), exact_bytes);
    return;
  }
  piece.set_type(v1::DATA_TYPE_COMPRESSED);
  std::ranges::copy(answer.change, add(piece, answer.change.size()));
}

void WeightReader::ReadPieces(size_t max_bytes, AddPiece add) {
  v1::Tensor piece;
  bool has_pieces = false;
  const bool one_shard = model_->layout.shard_count() == 1;
  size_t bytes = 0;
  while (!done()) {
    const int index = tensors_[next_];
    const DenseTensor& tensor = *model_->tensors[index];
    const DenseTensor::Geometry& geometry = tensor.geometry();
    const ElementType type = TypeOf(index);
    if (IsCompressed(index)) {
      // By the weights' size, which bounds both the piece and the work of compressing it.
      bytes += PieceOverhead(index) + tensor.BlockSize(next_block_) * sizeof(float);
      if (std::exchange(has_pieces, true) && bytes > max_bytes) return;
      ReadChange(add);
      continue;
    }

    // A piece is a run of neighbouring blocks, which only a lone shard has more than one of.
    bytes += PieceOverhead(index);
    const int64_t first_block = next_block_;
    size_t piece_bytes = 0;
    while (next_block_ < tensor.block_count() && (one_shard || next_block_ == first_block)) {
      const size_t block_bytes = tensor.BlockSize(next_block_) * ElementBytes(type);
      if (bytes + block_bytes > max_bytes && (has_pieces || piece_bytes > 0)) break;
      bytes += block_bytes;
      piece_bytes += block_bytes;
      ++next_block_;
    }
    if (piece_bytes == 0 && (next_block_ < tensor.block_count() || bytes > max_bytes)) return;

    // Shard 0 speaks for a tensor without elements, so that it too comes back.
    if (piece_bytes > 0 || (geometry.blocks.elements() == 0 && geometry.shard == 0)) {
      const v1::TensorSpec& spec = model_->layout.spec().tensors(index);
      has_pieces = true;
      piece.set_name(spec.name());
      *piece.mutable_shape() = spec.shape();
      piece.set_type(DataTypeOf(type));
      LabelWords(spec, piece);
      const int64_t start = tensor.BlockStart(first_block);
      piece.set_offset(piece_bytes > 0 ? geometry.blocks.GlobalOffset(geometry.shard, start) : 0);
      char* const data = add(piece, piece_bytes);
      for (int64_t block = first_block; block < next_block_; ++block) {
        tensor.Read(block, average_, type,
                    data + (tensor.BlockStart(block) - start) * ElementBytes(type));
      }
    }
    if (next_block_ == tensor.block_count()) {
      ++next_;
      next_block_ = 0;
    }
  }
}

absl::Status LookupRows(const v1::LookupRequest& request, const ShardJob::View& view, int shard,
                        MessageWriter& response) {
  const Model& model = *view.model;
  if (request.average()) PARAMD_RETURN_IF_ERROR(model.config.CheckHasAverage());
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(request.type()));
  v1::LookupResponse head;
  head.set_step(view.step);
  head.set_position(view.position);
  response.AddFields(head);
  size_t reply_bytes = 0;
  std::vector<int64_t> ids;
  for (const v1::Rows& wanted : request.tables()) {
    PARAMD_ASSIGN_OR_RETURN(const int index, model.layout.FindTable(wanted.table()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count, model.CheckIds(index, wanted, shard));
    const RowTable& table = *model.tables[index];
    const size_t bytes = count * table.dim() * ElementBytes(type);
    reply_bytes += bytes + wanted.table().size() + kPieceOverheadBytes;
    if (reply_bytes > kMaxReplyBytes) {
      return Exhausted("the rows take %d bytes or more, but a reply holds %d; ask for fewer a call",
                       reply_bytes, kMaxReplyBytes);
    }
    v1::Rows rows;
    rows.set_table(wanted.table());
    rows.set_type(DataTypeOf(type));
    char* const data = response.AddPiece(v1::LookupResponse::kTablesFieldNumber, rows, bytes);
    if (count == 0) continue;
    ids.resize(count);
    std::memcpy(ids.data(), wanted.ids().data(), wanted.ids().size());
    PARAMD_RETURN_IF_ERROR(table.Lookup(ids, request.average(), type, data).status());
  }
  return absl::OkStatus();
}

Task<absl::Status> ScanRows(const v1::ScanRowsRequest& request, const ShardJob::View& view,
                            Executor& executor, const SendRows& send) {
  const Model& model = *view.model;
  if (request.average()) PARAMD_CO_RETURN_IF_ERROR(model.config.CheckHasAverage());
  PARAMD_CO_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(request.type()));
  PARAMD_CO_ASSIGN_OR_RETURN(const int index, model.layout.FindTable(request.table()));
  const RowTable& table = *model.tables[index];
  const size_t row_bytes = request.ids_only() ? 0 : table.dim() * ElementBytes(type);
  const size_t most = kChunkBytes / (row_bytes + sizeof(int64_t)) + 1;

  v1::ScanRowsResponse response;
  response.set_step(view.step);
  v1::Rows& rows = *response.mutable_weights()->add_sparse();
  rows.set_table(request.table());
  rows.set_type(DataTypeOf(type));
  response.set_next(request.start());
  const auto read = [&] {
    PARAMD_ASSIGN_OR_RETURN(TieredRows::Scanned batch, table.rows()->Scan(response.next(), most));
    if (!request.ids_only()) {
      PARAMD_RETURN_IF_ERROR(
          ReadPresentRows(table, request.average(), type, batch.ids, *rows.mutable_data()));
    }
    rows.set_ids(batch.ids.data(), batch.ids.size() * sizeof(int64_t));
    response.set_next(batch.next);
    return absl::OkStatus();
  };
  absl::Status status;
  do {
    const Lane lane = table.may_use_disk() ? Lane::kRows : Lane::kApply;
    co_await executor.SwitchTo(lane);
    status = read();
    if (status.ok()) status = co_await send(response);
  } while (status.ok() && response.next() != 0);
  co_await executor.SwitchTo(Lane::kCalls);
  co_return status;
}

void DescribeModel(const v1::DescribeJobRequest& request, const Model& model,
                   v1::DescribeJobResponse& response) {
  if (model.layout.message().revision() != request.known_revision()) {
    *response.mutable_layout() = model.layout.message();
  }
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const DenseTensor& tensor = *model.tensors[i];
    v1::Holding& holding = *response.add_tensors();
    holding.set_group(model.config.tensors[i].group);
    holding.set_parameters(
        LocalParameters(model.layout.spec().tensors(static_cast<int>(i)), tensor.geometry()));
    holding.set_memory_bytes(tensor.geometry().MemoryBytes());
    holding.set_awaits_values(!tensor.has_values());
  }
  for (size_t i = 0; i < model.tables.size(); ++i) {
    const RowTable& table = *model.tables[i];
    const int64_t rows = table.size();
    v1::Holding& holding = *response.add_tables();
    holding.set_group(model.config.tables[i].group);
    holding.set_parameters(rows * static_cast<int64_t>(table.dim()));
    holding.set_memory_bytes(table.MemoryBytes());
    holding.set_candidates(table.candidates() != nullptr ? table.candidates()->size() : 0);
    holding.set_evicted_rows(table.evicted_rows());
    holding.set_disk_rows(table.rows()->cold_size());
    holding.set_disk_reads(table.rows()->disk_reads());
  }
}

absl::Status DescribeJob(const v1::DescribeJobRequest& request, const ShardJob& job,
                         const Model& model, v1::DescribeJobResponse& response) {
  PARAMD_ASSIGN_OR_RETURN(*response.mutable_rates(), job.Rates({}));
  *response.mutable_cursor() = response.rates().cursor();
  DescribeModel(request, model, response);
  for (const auto& [name, value] : job.metrics()) (*response.mutable_metrics())[name] = value;
  return absl::OkStatus();
}

}  // namespace paramd::server
