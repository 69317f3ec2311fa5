#include "client/cpp/data/weight_sink.h"

#include "client/cpp/data/routing.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {

absl::StatusOr<WeightSink> WeightSink::Open(const JobLayout& layout,
                                            const std::vector<DenseOut>& out, ReadOptions options,
                                            ElementType type) {
  WeightSink sink;
  sink.selection_.set_average(options.average);
  sink.selection_.set_type(DataTypeOf(type));
  sink.needed_.resize(layout.shard_count());
  for (const DenseOut& array : out) {
    PARAMD_ASSIGN_OR_RETURN(const BlockMap* blocks, RouteDense(layout, array));
    if (!sink.arrays_.emplace(array.name, array.values).second) {
      return Invalid("tensor %s is asked for twice", Quote(array.name));
    }
    sink.selection_.add_names(array.name);
    const v1::TensorSpec& spec = layout.spec().tensors(*layout.FindTensor(array.name));
    if (spec.buffer()) {
      *sink.selection_.add_buffers() = spec;
      // Some shard must say if it is no longer empty.
      if (blocks->elements() == 0) sink.needed_[0] = true;
    }
    sink.expected_ += blocks->elements();
    for (int shard = 0; shard < layout.shard_count(); ++shard) {
      if (blocks->LocalBlocks(shard) > 0) sink.needed_[shard] = true;
    }
  }
  return sink;
}

absl::StatusOr<WeightSink> WeightSink::Open(const JobLayout& layout,
                                            const std::vector<DenseOut>& out, ReadOptions options,
                                            Session& session) {
  const ElementType type = session.compression ? ElementType::kFloat32 : session.pull_type;
  PARAMD_ASSIGN_OR_RETURN(WeightSink sink, Open(layout, out, options, type));
  // A follower makes its tensors anew for each step, so it can remember no reader.
  if (!session.compression || options.average || session.cluster->is_follower()) return sink;
  sink.compressed_.emplace(session, options.exact);
  for (const DenseOut& array : out) {
    const int index = *layout.FindTensor(array.name);
    if (!layout.spec().tensors(index).buffer())
      sink.compressed_->AddTensor(array.name, index, layout.blocks(index));
  }
  return sink;
}

v1::Selection WeightSink::Selection(int shard) const {
  v1::Selection selection = selection_;
  if (compressed_) *selection.mutable_compressed() = compressed_->Request(shard);
  return selection;
}

absl::Status WeightSink::Take(const v1::Chunk& chunk, const MessageReader& message) {
  for (const v1::Tensor& piece : chunk.dense()) {
    ScatteredBytes data = message.DataOf(piece);
    if (compressed_ && compressed_->Has(piece.name())) {
      PARAMD_ASSIGN_OR_RETURN(const int64_t taken,
                              compressed_->Take(piece, data, arrays_.at(piece.name())));
      received_ += taken;
      continue;
    }
    PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(piece.type()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count, CountItems(data, ElementBytes(type), "elements"));
    const auto array = arrays_.find(piece.name());
    if (array == arrays_.end() || piece.offset() < 0 ||
        piece.offset() > std::ssize(array->second) - count) {
      return absl::InternalError("a shard sent more of " + Quote(piece.name()) + " than there is");
    }
    data.Widen(type, array->second.subspan(piece.offset(), count));
    received_ += count;
  }
  return absl::OkStatus();
}

absl::Status WeightSink::CheckComplete() const {
  if (received_ == expected_) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("the shards sent %d of %d weights; does each address lead to its own shard?",
                      received_, expected_));
}

}  // namespace paramd::client
