#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "paramd/v1/service.pb.h"
#include "server/storage/model.h"

namespace paramd::server {

// One shard's part of a write: checked and copied, but not applied. Once Finish has succeeded,
// applying it cannot be refused. Not thread-safe.
class StagedPart {
 public:
  struct Dense {
    int tensor;
    // This shard's blocks, end to end.
    float* values;
    int64_t filled = 0;
  };

  struct Sparse {
    int table;
    std::span<int64_t> ids;
    float* values;
    int64_t filled = 0;
  };

  // Memory for the rows, and for those of them that a table does not have yet.
  struct RowMemory {
    std::shared_ptr<const Pages> pages;
    std::vector<MemoryPool::Reservation> new_rows;
  };

  // Checks the header, and takes all the memory that it declares.
  static absl::StatusOr<std::unique_ptr<StagedPart>> Begin(const v1::WriteHeader& header,
                                                           std::shared_ptr<const Model> model,
                                                           const ShardResources& resources);

  absl::Status Add(const v1::Tensor& piece);
  absl::Status Add(const v1::Rows& piece);
  // Checks that all has arrived, and reserves memory for new rows.
  absl::Status Finish();

  // A hash of what all parts of one write must agree on.
  uint64_t digest() const { return digest_; }
  bool initial() const { return initial_; }
  const std::vector<Dense>& dense() const { return dense_; }
  const std::vector<Sparse>& sparse() const { return sparse_; }
  // These keep the values alive. They are apart so that an open step can hold on to just one.
  const std::shared_ptr<const Pages>& dense_memory() const { return dense_memory_; }
  const std::shared_ptr<RowMemory>& row_memory() const { return row_memory_; }

 private:
  StagedPart(std::shared_ptr<const Model> model, const ShardResources& resources)
      : model_(std::move(model)), resources_(resources) {}

  absl::Status ReadOptions(const v1::WriteHeader& header);
  absl::Status DeclareTensors(const v1::WriteHeader& header);
  absl::Status DeclareRows(const v1::WriteHeader& header);
  absl::Status ReserveNewRows(const Sparse& rows);
  // Copies, scales and checks. If a value is refused, locate(index) says where it is.
  template <class Locate>
  absl::Status CopyIn(const char* from, ElementType type, std::span<float> to, Locate locate) const;

  std::shared_ptr<const Model> model_;
  const ShardResources& resources_;
  bool is_push_ = true;
  bool initial_ = false;
  double loss_scale_ = 1;
  float scale_ = 1;
  uint64_t digest_ = 0;

  std::vector<Dense> dense_;
  std::vector<Sparse> sparse_;
  // From an index in the model to one in `dense_` or `sparse_`.
  absl::flat_hash_map<int, size_t> dense_index_;
  absl::flat_hash_map<int, size_t> sparse_index_;
  std::shared_ptr<const Pages> dense_memory_;
  std::shared_ptr<RowMemory> row_memory_;
};

}  // namespace paramd::server
