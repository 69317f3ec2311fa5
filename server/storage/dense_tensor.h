#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/form/block_map.h"
#include "common/wire/element_codec.h"
#include "kernels/backend.h"
#include "server/base/memory_pool.h"
#include "server/storage/lock_set.h"
#include "server/storage/pulled_copies.h"

namespace paramd::server {

// One shard's blocks of a tensor, with their optimizer state. Blocks are numbered locally, and
// arrays of values hold all of the shard's blocks end to end.
//
// Reads are safe at any time and see each block whole. Only one thread may change a block.
class DenseTensor {
 public:
  // What decides the memory that a tensor needs.
  struct Geometry {
    Geometry(const BlockMap& blocks, int shard, std::span<const int64_t> shape,
             const kernels::OptimizerTraits& traits);

    int64_t MemoryBytes() const;
    // How many norms the rule takes over more than one block: 0 if each lies within one.
    int64_t SpanningNorms() const;
    // How many floats of state the norms within so many weights have.
    int64_t NormStatesIn(int64_t weights) const;

    BlockMap blocks;
    int shard;
    int64_t local_elements;
    size_t slot_stride;
    int state_slots;
    bool has_average;
    // Weights under one norm, or 0 if the rule takes none.
    int64_t norm_size = 0;
    bool has_norm_state = false;
  };

  // `values` must have the geometry's MemoryBytes.
  DenseTensor(const Geometry& geometry, bool has_values, const kernels::Backend& backend,
              kernels::Memory values, MemoryPool::Reservation reservation);

  const Geometry& geometry() const { return geometry_; }
  int64_t block_count() const { return static_cast<int64_t>(blocks_.size()); }
  int64_t BlockStart(int64_t block) const { return block * geometry_.blocks.block_elements(); }
  int64_t BlockSize(int64_t block) const {
    return geometry_.blocks.BlockSize(geometry_.shard, block);
  }

  // False until the initial values have arrived.
  bool has_values() const { return has_values_; }
  void MarkHasValues() { has_values_ = true; }

  // The position of the last record that may have changed it. For the task that applies changes.
  int64_t changed_at() const { return changed_at_; }
  void MarkChanged(int64_t position) { changed_at_ = position; }

  // Without an average, or before the first update, `average` reads the weights.
  void Read(int64_t block, bool average, ElementType type, void* to) const;
  // For a compressed pull. It also gives the block's weights.
  PulledCopies::Answer ReadChange(int64_t block, const PulledCopies::Request& request,
                                  std::vector<float>& weights) const;

  // These lock the block, and return the work that the caller must now have the back end do.
  kernels::Backend::Move BeginAssign(int64_t block, const float* values, LockSet& locks);
  kernels::Segment BeginUpdate(int64_t block, kernels::Values gradient, LockSet& locks);
  // The block as its next update sees it. Enough for Measure, which changes only state that readers
  // never see.
  kernels::Segment NextSegment(int64_t block, kernels::Values gradient) const;

  // For spanning norms: calls visit(norm, slice) for the part of a block's segment under each.
  template <class Visit>
  void SplitByNorm(int64_t block, const kernels::Segment& segment, const Visit& visit) const {
    const int64_t start = geometry_.blocks.GlobalOffset(geometry_.shard, BlockStart(block));
    for (int64_t at = start, end = start + BlockSize(block); at < end;) {
      const int64_t norm = at / geometry_.norm_size;
      const int64_t size = std::min(end, (norm + 1) * geometry_.norm_size) - at;
      visit(norm, segment.Slice(at - start, size));
      at += size;
    }
  }
  // One for each spanning norm, from its sums over all shards.
  std::vector<float> Factors(const kernels::Optimizer& optimizer, const kernels::Step& step,
                             std::span<const kernels::SquareSums> totals);

  // For checkpoints and loads. An image of a block is its weights, each slot of their state, and
  // the state of the norms within it. Nothing may change a block while it is saved.
  int64_t ImageFloats(int64_t block) const;
  void SaveBlock(int64_t block, float* image) const;
  void LoadBlock(int64_t block, const float* image, int64_t updates);
  // Between steps. 0 on a shard without blocks.
  int64_t updates() const { return blocks_.empty() ? 0 : blocks_.front().updates; }
  std::vector<float>& spanning_norm_states() { return spanning_norm_states_; }

 private:
  // Where the pieces of a block's image are in `values_`.
  std::vector<std::span<float>> PiecesOf(int64_t block) const;

  struct Block {
    // Guards no field: it keeps readers from the block's values and `updates` while they change,
    // but the one thread that changes them reads them without it.
    mutable absl::Mutex mu;
    // The same for all blocks between steps. Kept here so that it changes with the block.
    int64_t updates = 0;
    // Null until a compressed pull. Touch it only with `mu` locked for writing.
    mutable std::unique_ptr<PulledCopies> copies;
  };

  const Geometry geometry_;
  const kernels::Backend& backend_;
  MemoryPool::Reservation reservation_;
  // The weights, each slot of state, then the state of the norms that lie within a block.
  kernels::Memory values_;
  // Every shard keeps the state of a row that spans blocks, and moves it alike.
  std::vector<float> spanning_norm_states_;
  std::vector<Block> blocks_;
  std::atomic<bool> has_values_;
  int64_t changed_at_ = 0;
};

}  // namespace paramd::server
