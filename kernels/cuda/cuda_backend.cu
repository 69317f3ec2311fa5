// The only code that needs nvcc: the teams of threads, and the kernel that runs a pass on them.

#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>

#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/gpu_optimizer.h"

namespace paramd::kernels {
namespace cuda {

struct AddSums {
  __device__ SquareSums operator()(const SquareSums& a, const SquareSums& b) const {
    return {a.first + b.first, a.second + b.second};
  }
};

// As passes.h describes it. Both of CUB's reductions add in an order that is the same on each run.
template <uint32_t kSize>
struct Team {
  static constexpr uint32_t kThreads = kSize;

  template <class Work>
  __device__ __forceinline__ void ForEachLane(const Work& work) const {
    work(lane);
  }

  template <class Work, class Then>
  __device__ __forceinline__ float Reduce(const Work& work, const Then& then) const {
    const SquareSums own = work(lane);
    if constexpr (kSize == kWarpThreads) {
      using Reducer = cub::WarpReduce<SquareSums>;
      __shared__ typename Reducer::TempStorage storage[kBlockThreads / kWarpThreads];
      const SquareSums total = Reducer(storage[threadIdx.x / kWarpThreads]).Reduce(own, AddSums());
      const float result = lane == 0 ? then(total) : 0.0F;
      // Before the storage is used again.
      __syncwarp();
      return __shfl_sync(0xFFFFFFFF, result, 0);
    } else {
      using Reducer = cub::BlockReduce<SquareSums, kBlockThreads>;
      __shared__ typename Reducer::TempStorage storage;
      __shared__ float shared_result;
      const SquareSums total = Reducer(storage).Reduce(own, AddSums());
      if (lane == 0) shared_result = then(total);
      __syncthreads();
      const float result = shared_result;
      // Before either is written again.
      __syncthreads();
      return result;
    }
  }

  uint32_t lane;
};

// Left to itself, ptxas spills a few registers to fit one more block on a multiprocessor. Three
// blocks of 16-byte loads already keep more bytes in flight than the memory needs.
constexpr int kLeastBlocksPerMultiprocessor = 3;

template <class Pass, uint32_t kTeamThreads>
__global__ void __launch_bounds__(kBlockThreads, kLeastBlocksPerMultiprocessor)
    RunPass(const Grid grid) {
  const Grid::Seat seat = grid.SeatOf(kTeamThreads, blockIdx.x, threadIdx.x);
  Team<kTeamThreads> team{seat.lane};
  RunSeat<Pass>(team, grid, seat);
}

struct CudaLauncher {
  template <class Pass, uint32_t kTeamThreads>
  static void Launch(Stream& stream, const Grid& grid) {
    const cudaStream_t handle = static_cast<CudaStream&>(stream).Enter();
    RunPass<Pass, kTeamThreads><<<grid.Blocks(kTeamThreads), kBlockThreads, 0, handle>>>(grid);
    Check(cudaGetLastError(), "launching a kernel");
  }
};

}  // namespace cuda

std::unique_ptr<Backend> OpenCudaBackend(int device_index) {
  return std::make_unique<cuda::GpuBackendWithRules<cuda::CudaLauncher>>(
      cuda::OpenCudaDevice(device_index));
}

}  // namespace paramd::kernels
