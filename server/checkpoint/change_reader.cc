#include "server/checkpoint/change_reader.h"

#include <algorithm>
#include <string>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"

namespace paramd::server {
namespace {

// Turns the pieces of a snapshot of weights into one part's answers. Not thread-safe.
class ChangeEncoder {
 public:
  ChangeEncoder(const JobLayout& layout, int shard, ElementType type, int part, int parts)
      : layout_(layout), shard_(shard), type_(type), part_(part), parts_(parts) {}

  void Add(const Snapshot::Piece& piece) {
    if (piece.block >= 0) return AddBlock(piece);
    const v1::TableSpec& table = layout_.spec().tables(piece.index);
    AddRows(table, piece.rows);
    v1::Rows deleted = OwnIds(table, piece.deleted);
    if (deleted.ids().empty()) return;
    deleted_bytes_ += deleted.ByteSizeLong() + kPieceOverheadBytes;
    *deleted_.add_deleted() = std::move(deleted);
  }

  size_t bytes() const { return message_.size() + deleted_bytes_; }
  // It then starts the next.
  MessageWriter Finish() {
    message_.Enclose(v1::ReadChangesResponse::kWeightsFieldNumber);
    message_.AddFields(deleted_);
    deleted_.Clear();
    deleted_bytes_ = 0;
    return std::exchange(message_, {});
  }

 private:
  bool IsOwn(int64_t id) const { return parts_ == 1 || ShardOfRow(id, parts_) == part_; }

  v1::Rows OwnIds(const v1::TableSpec& table, std::vector<int64_t> ids) const {
    std::erase_if(ids, [&](int64_t id) { return !IsOwn(id); });
    v1::Rows rows;
    rows.set_table(table.name());
    rows.set_ids(ids.data(), ids.size() * sizeof(int64_t));
    return rows;
  }

  void AddRows(const v1::TableSpec& table, const HostRows& all) {
    v1::Rows rows = OwnIds(table, all.ids);
    if (rows.ids().empty()) return;
    rows.set_type(DataTypeOf(type_));
    const size_t dim = table.dim();
    const size_t row_bytes = dim * ElementBytes(type_);
    char* to = message_.AddPiece(v1::Chunk::kSparseFieldNumber, rows,
                                 rows.ids().size() / sizeof(int64_t) * row_bytes);
    if (parts_ == 1) return EncodeElements(all.values, type_, to);
    for (size_t i = 0; i < all.size(); ++i) {
      if (IsOwn(all.ids[i]))
        EncodeElements(std::span(all.values).subspan(i * dim, dim), type_,
                       std::exchange(to, to + row_bytes));
    }
  }

  void AddBlock(const Snapshot::Piece& piece) {
    const v1::TensorSpec& spec = layout_.spec().tensors(piece.index);
    const BlockMap& blocks = layout_.blocks(piece.index);
    const ElementType type = spec.buffer() ? ElementType::kFloat32 : type_;
    v1::Tensor tensor;
    tensor.set_name(spec.name());
    *tensor.mutable_shape() = spec.shape();
    tensor.set_type(DataTypeOf(type));
    LabelWords(spec, tensor);
    tensor.set_offset(blocks.GlobalOffset(shard_, piece.block * blocks.block_elements()));
    message_.AddPiece(v1::Chunk::kDenseFieldNumber, tensor, piece.rows.values, type);
  }

  const JobLayout& layout_;
  const int shard_;
  const ElementType type_;
  const int part_;
  const int parts_;
  MessageWriter message_;
  v1::ReadChangesResponse deleted_;
  size_t deleted_bytes_ = 0;
};

}  // namespace

Task<absl::Status> ReadChanges(const v1::ReadChangesRequest& request, Temporaries& temporaries,
                               const ShardResources& resources, const SendChanges& send,
                               const Call& call) {
  PARAMD_CO_ASSIGN_OR_RETURN(const auto kept, temporaries.Find(request.id()));
  if (!kept->changes)
    co_return Invalid("%s is not an id that OpenChanges gave", Quote(request.id()));
  const Temporaries::Changes& changes = *kept->changes;
  const int parts = std::max(changes.request.parts(), 1);
  if (request.part() < 0 || request.part() >= parts) {
    co_return Invalid("the changes were opened in %s, so there is no part %d", Count(parts, "part"),
                      request.part());
  }
  PARAMD_CO_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(changes.request.type()));
  ChangeEncoder encoder(changes.layout, resources.partition, type, request.part(), parts);
  for (PieceSpool::Reader reader(changes.spool); !reader.done();) {
    co_await resources.executor.SwitchTo(Lane::kBulk);
    PARAMD_CO_RETURN_IF_ERROR(call.interruption());
    // Half a chunk, since a piece may add a whole one.
    while (!reader.done() && encoder.bytes() < kChunkBytes / 2) {
      PARAMD_CO_ASSIGN_OR_RETURN(const Snapshot::Piece* piece, reader.Next());
      encoder.Add(*piece);
    }
    if (encoder.bytes() == 0) break;
    MessageWriter message = encoder.Finish();
    PARAMD_CO_RETURN_IF_ERROR(co_await send(message));
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
