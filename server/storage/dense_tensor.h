#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/optimizer.h"
#include "proto/block_map.h"
#include "proto/element_codec.h"
#include "server/storage/memory_pool.h"
#include "server/storage/pages.h"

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

    BlockMap blocks;
    int shard;
    int64_t local_elements;
    size_t slot_stride;
    int state_slots;
    bool has_average;
    // Weights under one norm, or 0 if the rule takes none.
    int64_t norm_size = 0;
    int64_t norm_states = 0;
  };

  // The sums of one block: it overlaps at most two norms that span blocks.
  struct BlockSums {
    int64_t first_norm = 0;
    std::array<kernels::SquareSums, 2> sums;
  };

  DenseTensor(const Geometry& geometry, bool has_values, MemoryPool::Reservation reservation);

  const Geometry& geometry() const { return geometry_; }
  int64_t block_count() const { return static_cast<int64_t>(blocks_.size()); }
  int64_t BlockStart(int64_t block) const { return block * geometry_.blocks.block_elements(); }
  int64_t BlockSize(int64_t block) const {
    return geometry_.blocks.BlockSize(geometry_.shard, block);
  }

  // False until the initial values have arrived.
  bool has_values() const { return has_values_; }
  void MarkHasValues() { has_values_ = true; }

  // Without an average, or before the first update, `average` reads the weights.
  void Read(int64_t block, bool average, ElementType type, void* to) const;
  void Assign(int64_t block, const float* values);

  // For a tensor without spanning norms.
  void Update(int64_t block, const kernels::Optimizer& optimizer, const kernels::Step& step,
              const float* gradient);

  // For one with: Measure each block, total the sums over all shards, then Factors and Finish.
  BlockSums Measure(int64_t block, const kernels::Optimizer& optimizer, const kernels::Step& step,
                    const float* gradient);
  std::vector<float> Factors(const kernels::Optimizer& optimizer, const kernels::Step& step,
                             std::span<const kernels::SquareSums> totals);
  void Finish(int64_t block, const kernels::Optimizer& optimizer, const kernels::Step& step,
              const float* gradient, std::span<const float> factors);

 private:
  struct Block {
    mutable absl::Mutex mu;
    // The same for all blocks between steps. Kept here so that it changes with the block.
    int64_t updates = 0;
  };

  // The block as the next update sees it.
  kernels::Segment NextSegment(int64_t block, const float* gradient);
  // Calls visit(norm, segment) for the part of the block under each norm.
  template <class Visit>
  void ForEachNorm(int64_t block, const float* gradient, Visit visit);

  const Geometry geometry_;
  MemoryPool::Reservation reservation_;
  Pages values_;
  std::vector<float> norm_states_;
  std::vector<Block> blocks_;
  std::atomic<bool> has_values_;
};

}  // namespace paramd::server
