#pragma once

#include <algorithm>
#include <cstdint>

namespace paramd {

// Which elements of one tensor each shard holds, as TensorPlacement in job.proto defines it.
// A shard keeps its blocks end to end; "local" numbers count within those. Immutable.
class BlockMap {
 public:
  BlockMap(int64_t elements, int64_t block_elements, int first_shard, int shard_count)
      : elements_(elements),
        block_elements_(block_elements),
        first_shard_(first_shard),
        shard_count_(shard_count) {}

  int64_t elements() const { return elements_; }
  int64_t block_elements() const { return block_elements_; }
  int64_t blocks() const { return (elements_ + block_elements_ - 1) / block_elements_; }

  int ShardOfBlock(int64_t block) const {
    return static_cast<int>((first_shard_ + block) % shard_count_);
  }

  int64_t LocalBlocks(int shard) const {
    return (blocks() - FirstBlock(shard) + shard_count_ - 1) / shard_count_;
  }

  int64_t LocalElements(int shard) const {
    const int64_t count = LocalBlocks(shard);
    return count == 0 ? 0 : (count - 1) * block_elements_ + BlockSize(shard, count - 1);
  }

  int64_t BlockSize(int shard, int64_t local_block) const {
    return std::min(block_elements_,
                    elements_ - GlobalOffset(shard, local_block * block_elements_));
  }

  // The index in the whole tensor of a shard's element.
  int64_t GlobalOffset(int shard, int64_t local_offset) const {
    const int64_t block = FirstBlock(shard) + local_offset / block_elements_ * shard_count_;
    return block * block_elements_ + local_offset % block_elements_;
  }

  // How many of a shard's elements, from this one on, are neighbours in the whole tensor too.
  int64_t RunLength(int shard, int64_t local_offset) const {
    const int64_t left = LocalElements(shard) - local_offset;
    if (shard_count_ == 1) return left;
    return std::min(left, block_elements_ - local_offset % block_elements_);
  }

 private:
  int FirstBlock(int shard) const { return (shard - first_shard_ + shard_count_) % shard_count_; }

  int64_t elements_;
  int64_t block_elements_;
  int first_shard_;
  int shard_count_;
};

}  // namespace paramd
