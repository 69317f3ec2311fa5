#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "kernels/cuda/device.h"

// A Device on the CUDA runtime.
namespace paramd::kernels::cuda {

// Throws std::runtime_error unless `result` is success. `doing` goes into the message.
void Check(cudaError_t result, const char* doing);

class CudaStream final : public Stream {
 public:
  explicit CudaStream(int device_index);
  ~CudaStream() override;
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  // Makes its GPU the calling thread's, as every use of the handle needs.
  cudaStream_t Enter() const;

  void CopyToDevice(void* to, const void* from, size_t bytes) override;
  void CopyToHost(void* to, const void* from, size_t bytes) override;
  void Wait() override;

 private:
  const int device_index_;
  cudaStream_t handle_ = nullptr;
};

// Its streams are CudaStreams. Throws std::runtime_error if the GPU cannot be used.
std::unique_ptr<Device> OpenCudaDevice(int index);

}  // namespace paramd::kernels::cuda
