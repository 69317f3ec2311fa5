#include "client/cpp/data/compressed_pull.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/compression.h"

namespace paramd::client {
namespace {

absl::Status NoSuchBlock(const v1::Tensor& piece) {
  return absl::InternalError(
      absl::StrFormat("a shard sent %s at offset %d, which was not asked for", Quote(piece.name()),
                      piece.offset()));
}

}  // namespace

void CompressedPull::AddTensor(const std::string& name, int index, const BlockMap& blocks) {
  places_[name] = tensors_.size();
  Tensor& tensor = tensors_.emplace_back(Tensor{index, blocks});
  tensor.blocks.resize(blocks.blocks());
  for (int64_t i = 0; i < blocks.blocks() && !is_exact_; ++i)
    tensor.blocks[i].held = session_->held.Find(index, i * blocks.block_elements());
}

v1::CompressedPull CompressedPull::Request(int shard) const {
  v1::CompressedPull request;
  *request.mutable_codec() = session_->compression->pull;
  // So that a worker frees the copies of the last one in its seat.
  request.set_reader(session_->rank ? *session_->rank : session_->worker_id);
  for (const Tensor& tensor : tensors_) {
    const int64_t size = tensor.map.block_elements();
    for (int64_t local = 0; local < tensor.map.LocalBlocks(shard); ++local) {
      const Block& block = tensor.blocks[tensor.map.GlobalOffset(shard, local * size) / size];
      const uint64_t version = block.held != nullptr ? block.held->version : 0;
      request.add_versions(block.is_taken ? kSkippedVersion : version);
    }
  }
  return request;
}

absl::StatusOr<int64_t> CompressedPull::Take(const v1::Tensor& piece, ScatteredBytes data,
                                             std::span<float> array) {
  if (array.empty()) return 0;
  Tensor& tensor = tensors_[places_.at(piece.name())];
  const int64_t offset = piece.offset();
  const int64_t size = tensor.map.block_elements();
  if (offset < 0 || offset >= std::ssize(array) || offset % size != 0) return NoSuchBlock(piece);
  array = array.subspan(offset, std::min(size, std::ssize(array) - offset));
  Block& block = tensor.blocks[offset / size];

  auto next = std::make_shared<HeldWeights::Block>(HeldWeights::Block{piece.version()});
  if (piece.type() == v1::DATA_TYPE_COMPRESSED) {
    const absl::Status status = Decompress(data.ToString(), next->values);
    if (!status.ok() || block.held == nullptr || next->values.size() != array.size())
      return NoSuchBlock(piece);
    std::ranges::transform(block.held->values, next->values, next->values.begin(), std::plus());
  } else {
    if (data.size() != array.size_bytes()) return NoSuchBlock(piece);
    next->values.resize(array.size());
    data.CopyTo(next->values.data(), array.size_bytes());
  }
  std::ranges::copy(next->values, array.begin());
  const bool is_kept = piece.version() != 0;
  session_->held.Set(tensor.index, offset, is_kept ? std::move(next) : nullptr);
  if (!is_kept && !session_->has_told_of_memory.exchange(true)) {
    session_->cluster->log()(absl::StrFormat(
        "a shard has no memory to remember what this worker has of job %s, so some pulls are not "
        "compressed",
        Quote(session_->name)));
  }
  block = {.is_taken = true};
  elements_taken_ += std::ssize(array);
  return std::ssize(array);
}

}  // namespace paramd::client
