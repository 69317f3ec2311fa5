#include "server/checkpoint/change_reader.h"

#include <algorithm>
#include <string>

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
    const size_t dim = table.dim();
    const std::vector<int64_t>& ids = piece.rows.ids;
    for (size_t first = 0, end = 0; first < ids.size(); first = end + 1) {
      end = std::find_if_not(ids.begin() + static_cast<ptrdiff_t>(first), ids.end(),
                             [&](int64_t id) { return IsOwn(id); }) -
            ids.begin();
      if (end == first) continue;
      v1::Rows& rows = PieceOf(table, *response_.mutable_weights()->mutable_sparse());
      rows.set_type(DataTypeOf(type_));
      AppendIds(std::span(ids).subspan(first, end - first), rows);
      AppendValues(std::span(piece.rows.values).subspan(first * dim, (end - first) * dim), type_,
                   *rows.mutable_data());
    }
    for (const int64_t id : piece.deleted) {
      if (IsOwn(id)) AppendIds({&id, 1}, PieceOf(table, *response_.mutable_deleted()));
    }
  }

  size_t bytes() const { return bytes_; }
  const v1::ReadChangesResponse& response() const { return response_; }
  void Clear() {
    response_.Clear();
    bytes_ = 0;
  }

 private:
  bool IsOwn(int64_t id) const { return parts_ == 1 || ShardOfRow(id, parts_) == part_; }

  void AddBlock(const Snapshot::Piece& piece) {
    const v1::TensorSpec& spec = layout_.spec().tensors(piece.index);
    const BlockMap& blocks = layout_.blocks(piece.index);
    const ElementType type = spec.buffer() ? ElementType::kFloat32 : type_;
    v1::Tensor& tensor = *response_.mutable_weights()->add_dense();
    tensor.set_name(spec.name());
    *tensor.mutable_shape() = spec.shape();
    tensor.set_type(DataTypeOf(type));
    LabelWords(spec, tensor);
    tensor.set_offset(blocks.GlobalOffset(shard_, piece.block * blocks.block_elements()));
    bytes_ += tensor.ByteSizeLong() + kPieceOverheadBytes;
    AppendValues(piece.rows.values, type, *tensor.mutable_data());
  }

  v1::Rows& PieceOf(const v1::TableSpec& table,
                    google::protobuf::RepeatedPtrField<v1::Rows>& pieces) {
    if (pieces.empty() || pieces.rbegin()->table() != table.name()) {
      pieces.Add()->set_table(table.name());
      bytes_ += table.name().size() + kPieceOverheadBytes;
    }
    return *pieces.rbegin();
  }

  void AppendIds(std::span<const int64_t> ids, v1::Rows& rows) {
    rows.mutable_ids()->append(reinterpret_cast<const char*>(ids.data()), ids.size_bytes());
    bytes_ += ids.size_bytes();
  }

  void AppendValues(std::span<const float> values, ElementType type, std::string& data) {
    const size_t before = data.size();
    data.resize(before + values.size() * ElementBytes(type));
    EncodeElements(values, type, &data[before]);
    bytes_ += data.size() - before;
  }

  const JobLayout& layout_;
  const int shard_;
  const ElementType type_;
  const int part_;
  const int parts_;
  v1::ReadChangesResponse response_;
  size_t bytes_ = 0;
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
  Snapshot::Piece piece;
  for (int64_t offset = 0; offset < changes.spool.end();) {
    co_await resources.executor.SwitchTo(Lane::kBulk);
    PARAMD_CO_RETURN_IF_ERROR(call.interruption());
    // Half a chunk, since a piece may add a whole one.
    while (offset < changes.spool.end() && encoder.bytes() < kChunkBytes / 2) {
      PARAMD_CO_RETURN_IF_ERROR(changes.spool.Read(offset, piece));
      encoder.Add(piece);
    }
    if (encoder.bytes() > 0) PARAMD_CO_RETURN_IF_ERROR(co_await send(encoder.response()));
    encoder.Clear();
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
