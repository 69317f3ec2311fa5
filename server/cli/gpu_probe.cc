#include "server/cli/gpu_probe.h"

#include <array>

#include "common/base/status.h"
#include "server/storage/host_copies.h"

namespace paramd::cli {
namespace {

constexpr std::array<float, 2> kProbeInput = {3, 4};
constexpr double kProbeSquares = 25;

}  // namespace

absl::StatusOr<GpuProbe> GpuProbe::Start(const kernels::Backend& backend) {
  GpuProbe probe(backend);
  PARAMD_RETURN_IF_ERROR(Contained([&] {
    probe.input_ = backend.Allocate(sizeof(kProbeInput));
    server::CopyFromHost(backend, kProbeInput.data(), {probe.input_.floats(), kProbeInput.size()});
    return probe.RunKernel();
  }));
  return probe;
}

absl::Status GpuProbe::Check() const { return RunKernel().ok() ? absl::OkStatus() : RunKernel(); }

absl::Status GpuProbe::RunKernel() const {
  return Contained([this] {
    const kernels::Backend::Run run{input_.floats(), kProbeInput.size()};
    const double squares = backend_.SumSquares({&run, 1}).front();
    if (squares == kProbeSquares) return absl::OkStatus();
    return absl::InternalError(absl::StrFormat("a kernel gave %g, not %g", squares, kProbeSquares));
  });
}

}  // namespace paramd::cli
