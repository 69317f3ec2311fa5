#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/session/compression_options.h"
#include "paramd/types.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// Compresses a worker's gradients, and keeps for each tensor a residual: what the job has not had
// of them, which goes into the next push. Not thread-safe.
class ErrorFeedback {
 public:
  using Blocks = std::vector<std::string>;

  // Forgets the last push. Its outcome must be known.
  void BeginWrite(double loss_scale);
  // Compresses the gradient with its residual, which does not change yet. The answer lasts until
  // the next write.
  absl::StatusOr<const Blocks*> Add(const DenseIn& gradient, int64_t block_elements,
                                    const CompressionOptions& options);

  // The residuals take what the result says that the job has not. Only the first call counts.
  void NoteResult(const v1::WriteResult& result);
  // The push has failed, so they take all of it, and NoteResult may still follow. If the next push
  // brings the same gradients, it is a retry and adds nothing. Returns whether they took any.
  bool NoteFailure(std::span<const DenseIn> gradients);

  // Empty for zeros.
  std::span<const float> Residual(const std::string& name) const;
  void SetResidual(const std::string& name, std::span<const float> values);

 private:
  struct Tensor {
    std::vector<float> residual;
    // The hash of the gradient of the push that failed last, or 0.
    size_t failed = 0;
  };

  struct Pushed {
    // The gradient and the residual, until they become the residual.
    std::vector<float> sum;
    Blocks blocks;
  };

  void KeepSums();

  std::map<std::string, Tensor> tensors_;
  std::map<std::string, Pushed> pushed_;
  float loss_scale_ = 1;
  bool has_result_ = false;
  bool has_failed_ = false;
};

}  // namespace paramd::client
