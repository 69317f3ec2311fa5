#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/wire_message.h"
#include "server/serving/served_step.h"

// Reads the rows of a follower's step, a message at a time. Reading may wait for a disk.
namespace paramd::server {

// The rows of some ids, in their order. Not thread-safe.
class ServedLookup {
 public:
  // `wanted` must outlive it.
  static absl::StatusOr<ServedLookup> Open(
      std::shared_ptr<const ServedStep> step,
      const google::protobuf::RepeatedPtrField<v1::Rows>& wanted, v1::DataType type, int shard);

  // Checks that one Read can return it all, as a unary call needs.
  absl::Status CheckFitsOneReply() const;
  bool done() const { return next_ == tables_.size(); }
  // Adds the next `max_bytes` or a little more, as Rows under the field number.
  absl::Status Read(size_t max_bytes, int field, MessageWriter& message);

 private:
  std::shared_ptr<const ServedStep> step_;
  ElementType type_ = ElementType::kFloat32;
  // Each table's index, and the bytes of its ids.
  std::vector<std::pair<int, const std::string*>> tables_;
  size_t reply_bytes_ = 0;
  size_t next_ = 0;
  size_t next_id_ = 0;
};

// All rows of a table. Not thread-safe.
class ServedScan {
 public:
  static absl::StatusOr<ServedScan> Open(std::shared_ptr<const ServedStep> step,
                                         const v1::ScanRowsRequest& request);

  // Call it until an answer's `next` is 0. An answer may have no rows.
  absl::StatusOr<v1::ScanRowsResponse> Read();

 private:
  // An id that the step's deltas have.
  struct Changed {
    uint64_t key;
    int64_t id;
    bool is_deleted;
  };

  std::shared_ptr<const ServedStep> step_;
  int table_ = 0;
  ElementType type_ = ElementType::kFloat32;
  bool ids_only_ = false;
  // By ScanKey, as `next_` is.
  std::vector<Changed> changed_;
  uint64_t next_ = 0;
};

}  // namespace paramd::server
