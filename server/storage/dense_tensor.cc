#include "server/storage/dense_tensor.h"

#include <algorithm>
#include <utility>

#include "server/config/placement.h"

namespace paramd::server {
namespace {

constexpr size_t kFloatsPerPage = 1024;
constexpr size_t kSkewFloats = 144;

// Slots that lie a whole number of pages apart compete for the same cache sets, and their loads
// falsely wait for each other's stores.
size_t SlotStride(size_t elements) {
  const size_t padded = PadToLine(elements);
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
  const bool by_row = traits.norm_scope == kernels::NormScope::kRow;
  norm_size = by_row ? RowElements(shape) : blocks.elements();
  // Every shard keeps the state of a row that spans blocks, and moves it alike.
  if (by_row) norm_states = SpanningNorms() > 0 ? SpanningNorms() : local_elements / norm_size;
}

int64_t DenseTensor::Geometry::MemoryBytes() const {
  return static_cast<int64_t>((slot_stride * (1 + state_slots) + norm_states) * sizeof(float));
}

int64_t DenseTensor::Geometry::SpanningNorms() const {
  return norm_size > blocks.block_elements() ? blocks.elements() / norm_size : 0;
}

DenseTensor::DenseTensor(const Geometry& geometry, bool has_values,
                         MemoryPool::Reservation reservation)
    : geometry_(geometry),
      reservation_(std::move(reservation)),
      values_(geometry.slot_stride * (1 + geometry.state_slots) * sizeof(float)),
      norm_states_(geometry.norm_states),
      blocks_(geometry.blocks.LocalBlocks(geometry.shard)),
      has_values_(has_values) {}

void DenseTensor::Read(int64_t block, bool average, ElementType type, void* to) const {
  const absl::ReaderMutexLock lock(&blocks_[block].mu);
  const bool from_average = average && geometry_.has_average && blocks_[block].updates > 0;
  const float* slot =
      values_.floats() + (from_average ? geometry_.state_slots * geometry_.slot_stride : 0);
  EncodeElements({slot + BlockStart(block), static_cast<size_t>(BlockSize(block))}, type, to);
}

void DenseTensor::Assign(int64_t block, const float* values) {
  const absl::MutexLock lock(&blocks_[block].mu);
  std::copy_n(values + BlockStart(block), BlockSize(block), values_.floats() + BlockStart(block));
}

kernels::Segment DenseTensor::NextSegment(int64_t block, const float* gradient) {
  return {.weights = values_.floats() + BlockStart(block),
          .slot_stride = geometry_.slot_stride,
          .gradient = gradient + BlockStart(block),
          .size = static_cast<size_t>(BlockSize(block)),
          .updates = blocks_[block].updates + 1};
}

void DenseTensor::Update(int64_t block, const kernels::Optimizer& optimizer,
                         const kernels::Step& step, const float* gradient) {
  kernels::Segment segment = NextSegment(block, gradient);
  if (!norm_states_.empty()) {
    segment.norm_state = &norm_states_[BlockStart(block) / geometry_.norm_size];
  }
  const absl::MutexLock lock(&blocks_[block].mu);
  optimizer.Update(step, {&segment, 1});
  ++blocks_[block].updates;
}

template <class Visit>
void DenseTensor::ForEachNorm(int64_t block, const float* gradient, Visit visit) {
  kernels::Segment part = NextSegment(block, gradient);
  int64_t at = geometry_.blocks.GlobalOffset(geometry_.shard, BlockStart(block));
  for (const int64_t end = at + BlockSize(block); at < end;) {
    const int64_t norm = at / geometry_.norm_size;
    const int64_t size = std::min(end, (norm + 1) * geometry_.norm_size) - at;
    part.size = size;
    visit(norm, part);
    part.weights += size;
    part.gradient += size;
    at += size;
  }
}

// Needs no lock, because it changes only state that readers never see.
DenseTensor::BlockSums DenseTensor::Measure(int64_t block, const kernels::Optimizer& optimizer,
                                            const kernels::Step& step, const float* gradient) {
  BlockSums result;
  size_t parts = 0;
  ForEachNorm(block, gradient, [&](int64_t norm, const kernels::Segment& part) {
    if (parts == 0) result.first_norm = norm;
    result.sums.at(parts++) = optimizer.Measure(step, part);
  });
  return result;
}

std::vector<float> DenseTensor::Factors(const kernels::Optimizer& optimizer,
                                        const kernels::Step& step,
                                        std::span<const kernels::SquareSums> totals) {
  std::vector<float> factors(totals.size());
  for (size_t norm = 0; norm < totals.size(); ++norm) {
    factors[norm] =
        optimizer.Factor(step, totals[norm], norm_states_.empty() ? nullptr : &norm_states_[norm]);
  }
  return factors;
}

void DenseTensor::Finish(int64_t block, const kernels::Optimizer& optimizer,
                         const kernels::Step& step, const float* gradient,
                         std::span<const float> factors) {
  const absl::MutexLock lock(&blocks_[block].mu);
  ForEachNorm(block, gradient, [&](int64_t norm, const kernels::Segment& part) {
    optimizer.Finish(step, part, factors[norm]);
  });
  ++blocks_[block].updates;
}

}  // namespace paramd::server
