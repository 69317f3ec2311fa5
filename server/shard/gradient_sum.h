#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/shard/staged_part.h"
#include "server/storage/model.h"

namespace paramd::server {

// A shard's part of the gradient of the open step: the sum of the pushes so far.
//
// The first gradient for a tensor or row stays where it was staged, and later ones are added to it
// there, in the order of their commits. So a step of one push costs no copy, and the sum has the
// same bits on any number of shards. If little of a push is first, that is moved out so that the
// rest can go. Not thread-safe.
class GradientSum {
 public:
  struct TableSum {
    // Without repeats.
    RowGradients stripes;
    // By stripe: each id's place in its rows. They are filled when a second push comes.
    std::vector<absl::flat_hash_map<int64_t, size_t>> places;
  };

  // Takes the part's gradients of rows.
  void Fold(StagedPart& part, const Model& model, const ShardResources& resources);

  // By index in the model. A tensor is here even if this shard holds none of it.
  const std::map<int, StagedPart::Dense>& tensors() const { return tensors_; }
  const std::map<int, TableSum>& tables() const { return tables_; }

 private:
  // Of one table's rows, those from `firsts[stripe]` on.
  struct NewRows {
    int table;
    std::array<size_t, kStripes> firsts{};
  };

  void FoldDense(const StagedPart& part, const Model& model, const ShardResources& resources);
  NewRows FoldRows(StagedPart::Sparse& sparse, size_t dim, const ShardResources& resources);
  // These return what holds the values now, or null if there is no memory to move them to.
  std::shared_ptr<const void> MoveTensors(const std::vector<int>& tensors, size_t floats,
                                          const Model& model, const ShardResources& resources);
  std::shared_ptr<const void> MoveRows(const std::vector<NewRows>& tables, size_t floats,
                                       const Model& model, const ShardResources& resources);

  std::map<int, StagedPart::Dense> tensors_;
  std::map<int, TableSum> tables_;
  // The staged memory that the sums point into.
  std::vector<std::shared_ptr<const void>> held_;
};

}  // namespace paramd::server
