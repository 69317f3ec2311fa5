#pragma once

#include "kernels/backend.h"

#ifdef PARAMD_HAS_CUDA
#include "kernels/cuda/cuda_device.h"
#endif

namespace paramd::kernels {

// The yardstick of the GPU benchmark: the driver's own copy, where there is a driver.
inline void CopyWithinDevice([[maybe_unused]] const Backend& backend, const Backend::Move& move) {
#ifdef PARAMD_HAS_CUDA
  cuda::Check(cudaMemcpy(move.to, move.from, move.size * sizeof(float), cudaMemcpyDeviceToDevice),
              "copying");
  cuda::Check(cudaDeviceSynchronize(), "copying");
#else
  backend.Copy({&move, 1});
#endif
}

}  // namespace paramd::kernels
