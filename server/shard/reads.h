#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "paramd/v1/service.pb.h"
#include "server/shard/shard_job.h"

// Answers reads from a shard's weights. Replies are copies: a slow reader holds up no step.
namespace paramd::server {

using TensorList = google::protobuf::RepeatedPtrField<v1::Tensor>;

// Reads this shard's blocks of some tensors, a message at a time. Not thread-safe.
class WeightReader {
 public:
  // Without `memory` for what its reader has, a compressed pull gets the weights themselves.
  static absl::StatusOr<WeightReader> Open(const v1::Selection& selection,
                                           std::shared_ptr<const Model> model,
                                           MemoryPool* memory = nullptr);

  // Checks that one Read can return it all, as a unary call needs.
  absl::Status CheckFitsOneReply() const;
  bool done() const { return next_ == tensors_.size(); }
  // Replaces `pieces` by the next `max_bytes` or less, but at least one block.
  void Read(size_t max_bytes, TensorList& pieces);
  // The same as the fields of a Chunk.
  void Read(size_t max_bytes, MessageWriter& chunk);

 private:
  // add(piece, bytes) returns where the piece's data go.
  using AddPiece = absl::FunctionRef<char*(const v1::Tensor&, size_t)>;

  absl::Status SetCompression(const v1::CompressedPull& pull);
  bool IsCompressed(int tensor) const;
  void ReadPieces(size_t max_bytes, AddPiece add);
  // Of the next block.
  void ReadChange(AddPiece add);
  ElementType TypeOf(int tensor) const;
  size_t PieceOverhead(int tensor) const;

  std::shared_ptr<const Model> model_;
  std::vector<int> tensors_;
  bool average_ = false;
  ElementType type_ = ElementType::kFloat32;
  std::optional<v1::CompressedPull> compressed_;
  MemoryPool* memory_ = nullptr;
  int next_version_ = 0;
  size_t next_ = 0;
  int64_t next_block_ = 0;
};

// Writes a LookupResponse.
absl::Status LookupRows(const v1::LookupRequest& request, const ShardJob::View& view, int shard,
                        MessageWriter& response);

using SendRows = std::function<Task<absl::Status>(const v1::ScanRowsResponse&)>;
// Scans and calls `send` in Lane::kApply or Lane::kRows, and ends in Lane::kCalls.
Task<absl::Status> ScanRows(const v1::ScanRowsRequest& request, const ShardJob::View& view,
                            Executor& executor, const SendRows& send);

// The layout, and what the shard holds of each tensor and table.
void DescribeModel(const v1::DescribeJobRequest& request, const Model& model,
                   v1::DescribeJobResponse& response);
// All but the workers, which only the leader knows.
absl::Status DescribeJob(const v1::DescribeJobRequest& request, const ShardJob& job,
                         const Model& model, v1::DescribeJobResponse& response);

}  // namespace paramd::server
