#include "server/storage/dense_tensor.h"

#include <algorithm>
#include <utility>

#include "common/form/job_layout.h"
#include "server/storage/host_copies.h"

namespace paramd::server {
namespace {

constexpr size_t kFloatsPerPage = 1024;
constexpr size_t kSkewFloats = 144;

// Slots that lie a whole number of pages apart compete for the same cache sets, and their loads
// falsely wait for each other's stores.
size_t SlotStride(size_t elements) {
  const size_t padded = kernels::PadToLine(elements);
  return padded > 0 && padded % kFloatsPerPage == 0 ? padded + kSkewFloats : padded;
}

}  // namespace

DenseTensor::Geometry::Geometry(const BlockMap& blocks, int shard, std::span<const int64_t> shape,
                                const kernels::OptimizerTraits& traits)
    : blocks(blocks),
      shard(shard),
      local_elements(blocks.LocalElements(shard)),
      slot_stride(SlotStride(local_elements)),
      state_slots(traits.state_slots),
      has_average(traits.has_average) {
  if (blocks.elements() == 0 || traits.norm_scope == kernels::NormScope::kNone) return;
  has_norm_state = traits.norm_scope == kernels::NormScope::kRow;
  norm_size = has_norm_state ? RowElements(shape) : blocks.elements();
}

int64_t DenseTensor::Geometry::MemoryBytes() const {
  return static_cast<int64_t>((slot_stride * (1 + state_slots) + NormStatesIn(local_elements)) *
                              sizeof(float));
}

int64_t DenseTensor::Geometry::NormStatesIn(int64_t weights) const {
  return has_norm_state && SpanningNorms() == 0 ? weights / norm_size : 0;
}

int64_t DenseTensor::Geometry::SpanningNorms() const {
  return norm_size > blocks.block_elements() ? blocks.elements() / norm_size : 0;
}

DenseTensor::DenseTensor(const Geometry& geometry, bool has_values, const kernels::Backend& backend,
                         kernels::Memory values, MemoryPool::Reservation reservation)
    : geometry_(geometry),
      backend_(backend),
      reservation_(std::move(reservation)),
      values_(std::move(values)),
      spanning_norm_states_(geometry.has_norm_state ? geometry.SpanningNorms() : 0),
      blocks_(geometry.blocks.LocalBlocks(geometry.shard)),
      has_values_(has_values) {}

void DenseTensor::Read(int64_t block, bool average, ElementType type, void* to) const {
  const absl::ReaderMutexLock lock(&blocks_[block].mu);
  const bool from_average = average && geometry_.has_average && blocks_[block].updates > 0;
  const float* from = values_.floats() + BlockStart(block) +
                      (from_average ? geometry_.state_slots * geometry_.slot_stride : 0);
  backend_.Gather({&from, 1}, BlockSize(block), [&](size_t /*row*/, std::span<const float> values) {
    EncodeElements(values, type, to);
  });
}

PulledCopies::Answer DenseTensor::ReadChange(int64_t block, const PulledCopies::Request& request,
                                             std::vector<float>& weights) const {
  const Block& held = blocks_[block];
  weights.resize(BlockSize(block));
  const absl::MutexLock lock(&held.mu);
  CopyToHost(backend_, {values_.floats() + BlockStart(block), weights.size()}, weights.data());
  if (held.copies == nullptr) held.copies = std::make_unique<PulledCopies>();
  return held.copies->Pull(request, weights, held.updates);
}

kernels::Backend::Move DenseTensor::BeginAssign(int64_t block, const float* values,
                                                LockSet& locks) {
  locks.Lock(blocks_[block].mu);
  // A compressed change would bring only a part of the new values.
  blocks_[block].copies.reset();
  return {values + BlockStart(block), values_.floats() + BlockStart(block),
          static_cast<size_t>(BlockSize(block))};
}

kernels::Segment DenseTensor::NextSegment(int64_t block, kernels::Values gradient) const {
  kernels::Segment segment{.weights = values_.floats() + BlockStart(block),
                           .slot_stride = geometry_.slot_stride,
                           .gradient = gradient + BlockStart(block),
                           .size = static_cast<size_t>(BlockSize(block)),
                           .updates = blocks_[block].updates + 1,
                           .norm_size = static_cast<size_t>(geometry_.norm_size)};
  if (geometry_.has_norm_state && spanning_norm_states_.empty()) {
    segment.norm_state = values_.floats() + geometry_.slot_stride * (1 + geometry_.state_slots) +
                         BlockStart(block) / geometry_.norm_size;
  }
  return segment;
}

kernels::Segment DenseTensor::BeginUpdate(int64_t block, kernels::Values gradient, LockSet& locks) {
  const kernels::Segment segment = NextSegment(block, gradient);
  locks.Lock(blocks_[block].mu);
  const int64_t updates = ++blocks_[block].updates;
  if (blocks_[block].copies != nullptr) blocks_[block].copies->DropReadersBehind(updates);
  return segment;
}

std::vector<float> DenseTensor::Factors(const kernels::Optimizer& optimizer,
                                        const kernels::Step& step,
                                        std::span<const kernels::SquareSums> totals) {
  std::vector<float> factors(totals.size());
  for (size_t norm = 0; norm < totals.size(); ++norm) {
    factors[norm] =
        optimizer.Factor(step, totals[norm], geometry_.norm_size,
                         geometry_.has_norm_state ? &spanning_norm_states_[norm] : nullptr);
  }
  return factors;
}

std::vector<std::span<float>> DenseTensor::PiecesOf(int64_t block) const {
  std::vector<std::span<float>> pieces;
  float* slot = values_.floats();
  for (int i = 0; i <= geometry_.state_slots; ++i, slot += geometry_.slot_stride) {
    pieces.emplace_back(slot + BlockStart(block), BlockSize(block));
  }
  if (const int64_t norms = geometry_.NormStatesIn(BlockSize(block)); norms > 0) {
    pieces.emplace_back(slot + geometry_.NormStatesIn(BlockStart(block)), norms);
  }
  return pieces;
}

int64_t DenseTensor::ImageFloats(int64_t block) const {
  return BlockSize(block) * (1 + geometry_.state_slots) + geometry_.NormStatesIn(BlockSize(block));
}

void DenseTensor::SaveBlock(int64_t block, float* image) const {
  for (const std::span<float> piece : PiecesOf(block)) {
    CopyToHost(backend_, piece, image);
    image += piece.size();
  }
}

void DenseTensor::LoadBlock(int64_t block, const float* image, int64_t updates) {
  const absl::MutexLock lock(&blocks_[block].mu);
  blocks_[block].updates = updates;
  blocks_[block].copies.reset();
  for (const std::span<float> piece : PiecesOf(block)) {
    CopyFromHost(backend_, image, piece);
    image += piece.size();
  }
}

}  // namespace paramd::server
