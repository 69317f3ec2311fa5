#include "kernels/cuda/cuda_device.h"

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

namespace paramd::kernels::cuda {
namespace {

constexpr int kOldestMajorCapability = 8;

void Select(int index) { Check(cudaSetDevice(index), "selecting the GPU"); }

// For destructors, which cannot throw. The next call on a GPU that has failed does.
void LogFailure(cudaError_t result, const char* doing) {
  if (result == cudaSuccess || result == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "paramd: CUDA failed while %s: %s\n", doing, cudaGetErrorString(result));
}

std::string Mebibytes(size_t bytes) {
  return std::to_string((bytes + (1 << 20) - 1) >> 20) + " MiB";
}

std::string VersionText(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

void CheckDriverHasDevice(int index) {
  int driver = 0;
  Check(cudaDriverGetVersion(&driver), "looking for the driver");
  if (driver == 0) throw std::runtime_error("this machine has no NVIDIA driver");
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    throw std::runtime_error("the NVIDIA driver supports CUDA " + VersionText(driver) +
                             ", but paramd was built with " + VersionText(CUDART_VERSION));
  }
  if (result == cudaErrorNoDevice) throw std::runtime_error("the NVIDIA driver sees no GPU");
  Check(result, "counting the GPUs");
  if (index >= count) {
    throw std::runtime_error("the driver sees GPUs 0 to " + std::to_string(count - 1));
  }
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, std::string name)
      : index_(index), name_(std::move(name)), zeroing_(index) {}

  std::string name() const override { return name_; }
  size_t FreeBytes() const override { return FreeAndTotalBytes().first; }

  Memory Allocate(size_t bytes) override {
    if (bytes == 0) return {};
    Select(index_);
    void* data = nullptr;
    const cudaError_t result = cudaMalloc(&data, bytes);
    if (result == cudaErrorMemoryAllocation) {
      // Takes the error off this thread, where a later launch would find it.
      static_cast<void>(cudaGetLastError());
      const auto [free, total] = FreeAndTotalBytes();
      throw OutOfMemory("the GPU refused " + Mebibytes(bytes) + ", with " + Mebibytes(free) +
                        " of " + Mebibytes(total) + " free");
    }
    Check(result, "allocating");
    Memory memory(data, bytes, [index = index_](void* owned) {
      LogFailure(cudaSetDevice(index), "selecting the GPU");
      LogFailure(cudaFree(owned), "freeing");
    });
    // Other streams do not wait for this one, so it must be done before they see the memory.
    Check(cudaMemsetAsync(data, 0, bytes, zeroing_.Enter()), "zeroing");
    zeroing_.Wait();
    return memory;
  }

  Memory AllocatePinned(size_t bytes) override {
    Select(index_);
    void* data = nullptr;
    Check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable), "pinning host memory");
    return {data, bytes, [](void* owned) { LogFailure(cudaFreeHost(owned), "unpinning"); }};
  }

  std::unique_ptr<Stream> NewStream() override { return std::make_unique<CudaStream>(index_); }

 private:
  std::pair<size_t, size_t> FreeAndTotalBytes() const {
    Select(index_);
    std::pair<size_t, size_t> bytes;
    Check(cudaMemGetInfo(&bytes.first, &bytes.second), "asking for the free memory");
    return bytes;
  }

  const int index_;
  const std::string name_;
  CudaStream zeroing_;
};

}  // namespace

void Check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " +
                           cudaGetErrorString(result) + " (" + cudaGetErrorName(result) + ")");
}

CudaStream::CudaStream(int device_index) : device_index_(device_index) {
  Select(device_index_);
  Check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "creating a stream");
}

CudaStream::~CudaStream() { LogFailure(cudaStreamDestroy(handle_), "destroying a stream"); }

cudaStream_t CudaStream::Enter() const {
  Select(device_index_);
  return handle_;
}

void CudaStream::CopyToDevice(void* to, const void* from, size_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, Enter()), "copying to the GPU");
}

void CudaStream::CopyToHost(void* to, const void* from, size_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, Enter()), "copying from the GPU");
}

void CudaStream::Wait() { Check(cudaStreamSynchronize(Enter()), "running a batch"); }

std::unique_ptr<Device> OpenCudaDevice(int index) {
  // Loading a kernel at its first launch takes device memory, which a full GPU could refuse in the
  // middle of a step.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/1);
  CheckDriverHasDevice(index);
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, index), "asking what the GPU is");
  const std::string name = properties.name;
  if (properties.major < kOldestMajorCapability) {
    throw std::runtime_error(name + " has compute capability " + std::to_string(properties.major) +
                             "." + std::to_string(properties.minor) + ", but paramd needs 8.0");
  }
  return std::make_unique<CudaDevice>(index, name);
}

}  // namespace paramd::kernels::cuda
