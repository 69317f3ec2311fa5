#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/wire_message.h"
#include "server/storage/model.h"

namespace paramd::server {

// Reads the rows of any number of ids, in their order, a message at a time. Not thread-safe.
class RowReader {
 public:
  // It will be given so many ids.
  static absl::StatusOr<RowReader> Open(const v1::LookupHeader& header,
                                        std::shared_ptr<const Model> model, int shard);

  absl::Status Add(const google::protobuf::RepeatedPtrField<v1::Rows>& wanted);
  bool expects_ids() const { return std::ssize(ids_) < declared_; }
  absl::Status CheckHasAllIds() const;

  bool done() const { return next_id_ == ids_.size(); }
  // Adds the next `max_bytes` or a little more to the fields of a Chunk.
  absl::Status Read(size_t max_bytes, MessageWriter& chunk);
  bool may_use_disk() const { return !done() && model_->MayUseDisk(); }

 private:
  // The ids before `end`, from those of the run before.
  struct Run {
    int table;
    size_t end;
  };

  std::shared_ptr<const Model> model_;
  int shard_ = 0;
  int64_t declared_ = 0;
  bool average_ = false;
  ElementType type_ = ElementType::kFloat32;
  std::vector<int64_t> ids_;
  std::vector<Run> runs_;
  size_t next_id_ = 0;
  size_t next_run_ = 0;
};

}  // namespace paramd::server
