#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/wire/wire_message.h"
#include "paramd/v1/service.pb.h"
#include "server/shard/change_form.h"
#include "server/shard/staging_gate.h"
#include "server/storage/model.h"

namespace paramd::server {

// One shard's part of a write: checked and copied, but not applied. Once Finish has succeeded,
// applying it cannot be refused. Not thread-safe.
class StagedPart {
 public:
  // Values are in the back end's memory.
  struct Dense {
    int tensor;
    // This shard's blocks, end to end.
    float* values = nullptr;
    // Only a push that is a whole step stays narrow, and then `scale` is still to be applied.
    kernels::Format format = kernels::Format::kFloat32;
    float scale = 1;
    std::optional<ElementType> wire_type = std::nullopt;
    int64_t filled = 0;
    // How often it is sent. The copies lie end to end.
    int copies = 1;
  };

  struct Sparse {
    int table;
    int64_t declared = 0;
    float* values = nullptr;
    std::vector<int64_t> ids = {};
    // With a table's optimizer state.
    std::vector<uint32_t> updates = {};
    std::vector<int64_t> idle = {};
    // Of a push, from Finish until the step's sum takes them.
    RowGradients gradients = {};
  };

  // Memory for the rows, and for those of them that a table does not have yet.
  struct RowMemory {
    std::shared_ptr<const kernels::Memory> values;
    std::vector<RowSlots::Promise> new_rows;
    MemoryPool::Reservation ids;
  };

  // What an id costs while its write is staged and applied: itself, its place in the lists by
  // stripe, and for a push its entry in the step's sum. For narrow rows that is most of the write.
  static constexpr int64_t kBytesPerAssignedId = 32;
  static constexpr int64_t kBytesPerPushedId = 96;

  // What the ids of the write's lookup take, which the caller keeps.
  static int64_t LookupBytes(const v1::LookupHeader& lookup) {
    return lookup.ids() * int64_t{sizeof(int64_t)};
  }

  // Checks the header, and takes all the memory that it declares. `wait` may be null.
  static Task<absl::StatusOr<std::unique_ptr<StagedPart>>> Begin(
      const v1::WriteHeader& header, std::shared_ptr<const Model> model,
      const ShardResources& resources, const StagingGate::WaitOptions* wait);
  // The same for a part that was staged before, whose values have been checked.
  static absl::StatusOr<std::unique_ptr<StagedPart>> FromLog(const v1::WriteHeader& header,
                                                             std::shared_ptr<const Model> model,
                                                             const ShardResources& resources);

  // `message` is what parsed the piece, unless the stock parser did.
  absl::Status Add(const v1::Tensor& piece, const MessageReader& message = {});
  absl::Status Add(const v1::Rows& piece, const MessageReader& message = {});
  absl::Status Add(const google::protobuf::RepeatedPtrField<v1::Tensor>& dense,
                   const google::protobuf::RepeatedPtrField<v1::Rows>& sparse,
                   const MessageReader& message);
  // Checks that all has arrived, reserves memory for new rows, and fetches those on disk.
  absl::Status Finish();
  bool may_use_disk() const { return rows_ > 0 && model_->MayUseDisk(); }
  // Says that it stays until its step closes, so that no write waits for it to go.
  void LeaveGate() { pass_.reset(); }
  // Whether some of the declared data has not arrived.
  bool expects_data() const { return items_missing_ > 0; }
  // Whether Add reads each byte of the data once, so that it may lie in shared memory.
  bool reads_data_once() const {
    return !carries_state() && !resources_.backend.traits().reads_narrow_gradients;
  }
  // The memory that it takes, which also tells how long it takes to apply.
  int64_t DeclaredBytes() const;

  // A hash of what all parts of one write must agree on.
  uint64_t digest() const { return digest_; }
  const v1::AssignOptions& assign() const { return assign_; }
  bool initial() const { return initial_; }
  // Then its rows have no values.
  bool deletes_rows() const { return deletes_rows_; }
  const std::vector<Dense>& dense() const { return dense_; }
  const std::vector<Sparse>& sparse() const { return sparse_; }
  std::vector<Sparse>& sparse() { return sparse_; }
  // These keep the values alive. They are apart so that an open step can hold on to just one.
  const std::shared_ptr<const kernels::Memory>& dense_memory() const { return dense_memory_; }
  const std::shared_ptr<RowMemory>& row_memory() const { return row_memory_; }

 private:
  StagedPart(std::shared_ptr<const Model> model, const ShardResources& resources)
      : model_(std::move(model)), resources_(resources) {}

  absl::Status Declare(const v1::WriteHeader& header);
  absl::Status ReadOptions(const v1::WriteHeader& header);
  absl::Status DeclareTensors(const v1::WriteHeader& header);
  absl::Status DeclareRows(const v1::WriteHeader& header);
  int64_t RowWidth(int table) const { return FloatsPerRow(assign_, table, *model_); }
  absl::Status AddElements(int tensor, Dense& dense, const v1::Tensor& piece,
                           const ScatteredBytes& data, ElementType type);
  absl::Status AddCounts(const v1::Rows& piece, Sparse& sparse) const;
  absl::Status CheckRowSlots(int table, const ScatteredBytes& data, ElementType type) const;
  absl::Status ReserveRows(Sparse& sparse);
  int64_t IdBytes() const { return rows_ * (is_push_ ? kBytesPerPushedId : kBytesPerAssignedId); }
  absl::Status TakeMemory();

  // Says where the element with this index is, for an error.
  using Locate = absl::FunctionRef<std::string(int64_t)>;
  enum class Intake { kUnchecked, kWiden, kKeepNarrow };
  // The one copy on the host: it checks the elements, and widens and scales them unless told not
  // to.
  absl::Status CopyIn(const ScatteredBytes& data, ElementType type, void* to, Intake intake,
                      Locate locate) const;
  absl::Status RefuseValue(const ScatteredBytes& data, ElementType type, Locate locate) const;
  bool carries_state() const { return assign_.has_load_state() || assign_.load_table().state(); }
  float limit() const;

  std::shared_ptr<const Model> model_;
  const ShardResources& resources_;
  // Before the memory, so that it is given up after it.
  StagingGate::Pass pass_;
  v1::AssignOptions assign_;
  bool from_log_ = false;
  bool is_push_ = true;
  bool initial_ = false;
  bool deletes_rows_ = false;
  double loss_scale_ = 1;
  float scale_ = 1;
  // Where the present piece goes.
  float largest_stored_ = std::numeric_limits<float>::max();
  uint64_t digest_ = 0;
  // With each array padded to a cache line.
  size_t dense_floats_ = 0;
  size_t row_floats_ = 0;
  int64_t rows_ = 0;
  // Elements of tensors, and rows.
  int64_t items_missing_ = 0;

  std::vector<Dense> dense_;
  std::vector<Sparse> sparse_;
  // From an index in the model to one in `dense_` or `sparse_`.
  absl::flat_hash_map<int, size_t> dense_index_;
  absl::flat_hash_map<int, size_t> sparse_index_;
  std::shared_ptr<const kernels::Memory> dense_memory_;
  std::shared_ptr<RowMemory> row_memory_;
};

}  // namespace paramd::server
