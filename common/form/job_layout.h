#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/form/block_map.h"
#include "common/form/dtype.h"
#include "paramd/v1/job.pb.h"

namespace paramd {

using TensorSpecs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

inline std::span<const int64_t> ShapeOf(const v1::TensorSpec& tensor) {
  return {tensor.shape().data(), static_cast<size_t>(tensor.shape_size())};
}

int64_t ElementCount(std::span<const int64_t> shape);

// The elements under one index of the first axis. A tensor of rank 0 or 1 is a single row.
inline int64_t RowElements(std::span<const int64_t> shape) {
  return ElementCount(shape.size() < 2 ? shape : shape.subspan(1));
}

// These two need a spec that has been validated.
const Dtype& DtypeOf(const v1::TensorSpec& tensor);
// What its blocks are made of: float32 elements, or the words of a buffer.
int64_t WordCount(const v1::TensorSpec& tensor);

// A tensor's form is its shape and type.
bool HaveSameForm(const v1::TensorSpec& first, const v1::TensorSpec& second);
// Such as "[2, 3]" for float32, or "[2, 3] int64".
std::string DescribeForm(const v1::TensorSpec& tensor);

// A job's tensors and tables by name, and where they live. Clients and servers check requests
// with it, so both word their errors alike. Immutable.
class JobLayout {
 public:
  // `message` must come from a server, which has validated it.
  explicit JobLayout(v1::JobLayout message);

  const v1::JobLayout& message() const { return message_; }
  const v1::JobSpec& spec() const { return message_.spec(); }
  int shard_count() const { return message_.shard_count(); }
  const BlockMap& blocks(int tensor) const { return blocks_[tensor]; }

  // These return an index into the spec's tensors or tables.
  absl::StatusOr<int> FindTensor(const std::string& name) const;
  absl::StatusOr<int> FindTable(const std::string& name) const;
  bool Has(const std::string& name) const {
    return tensors_.contains(name) || tables_.contains(name);
  }

  absl::Status CheckShape(int tensor, std::span<const int64_t> shape) const;
  absl::Status CheckId(int table, int64_t id) const;
  // Fails unless each is a buffer of the job, and has that form there.
  absl::Status CheckBuffers(const TensorSpecs& expected) const;
  // The next revision, in which these buffers have these forms. Nothing has validated them.
  absl::StatusOr<v1::JobLayout> Redeclared(const TensorSpecs& buffers) const;

 private:
  absl::StatusOr<int> FindBuffer(const std::string& name) const;

  v1::JobLayout message_;
  std::vector<BlockMap> blocks_;
  absl::flat_hash_map<std::string, int> tensors_;
  absl::flat_hash_map<std::string, int> tables_;
};

}  // namespace paramd
