// Takes the place of cuda_backend.cu in a build without the CUDA toolkit.

#include <stdexcept>

#include "kernels/backend.h"

namespace paramd::kernels {

std::unique_ptr<Backend> OpenCudaBackend(int /*device_index*/) {
  throw std::runtime_error("this paramd was built without CUDA; build it with nvcc on the PATH");
}

}  // namespace paramd::kernels
