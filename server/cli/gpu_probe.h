#pragma once

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace paramd::cli {

// Runs a tiny kernel and checks its result. That finds a GPU for which the program has no code, and
// one with a sticky error, after which CUDA fails every call until the process ends.
// Thread-safe.
class GpuProbe {
 public:
  // Fails unless the kernel runs.
  static absl::StatusOr<GpuProbe> Start(const kernels::Backend& backend);

  // A single failure is passed over, since it may not last.
  absl::Status Check() const;

 private:
  explicit GpuProbe(const kernels::Backend& backend) : backend_(backend) {}

  absl::Status RunKernel() const;

  const kernels::Backend& backend_;
  kernels::Memory input_;
};

}  // namespace paramd::cli
