#include <csignal>
#include <cstdlib>

#include "gtest/gtest.h"
#include "kernels/backend.h"

namespace paramd::kernels {
namespace {

class SimulatedGpuDeathTest : public testing::TestWithParam<bool> {};

TEST_P(SimulatedGpuDeathTest, OnlyAStreamMayTouchDeviceMemory) {
  setenv("PARAMD_SIMULATED_GPU_NO_KEYS", GetParam() ? "" : "1", /*replace=*/1);
  const std::unique_ptr<Backend> gpu = OpenCudaBackend(0);
  const Memory memory = gpu->Allocate(sizeof(float));
  float* const row = memory.floats();
  volatile float* const trespass = row;
  // A sanitizer would report the faults that are meant here.
  std::signal(SIGSEGV, SIG_DFL);
  EXPECT_DEATH(*trespass = 1, "");

  gpu->Scatter({&row, 1}, 1, [](size_t /*row*/, std::span<float> window) { window[0] = 3; });
  const Backend::Run run{row, 1};
  EXPECT_EQ(gpu->SumSquares({&run, 1}).front(), 9);
  EXPECT_DEATH([[maybe_unused]] const float read = *trespass, "");
}

INSTANTIATE_TEST_SUITE_P(, SimulatedGpuDeathTest, testing::Bool(), [](const auto& test) {
  return test.param ? "WithAnyProtectionKeys" : "WithoutThem";
});

}  // namespace
}  // namespace paramd::kernels
