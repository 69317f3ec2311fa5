#include "kernels/cuda/gpu_backend.h"

#include <cstring>
#include <functional>
#include <utility>
#include <vector>

namespace paramd::kernels::cuda {
namespace {

using Move = Backend::Move;

static_assert(Backend::kMaxRowFloats * sizeof(float) <=
              std::min(TransferBuffer::kInputBytes, TransferBuffer::kOutputBytes));

// Smaller than a buffer, so that even one chunk of a push is filled and copied at the same time.
constexpr size_t kUploadWindowBytes = size_t{256} << 10;
constexpr size_t kMaxAddendsPerTask = TransferBuffer::kInputBytes / sizeof(const float*);

Task CopyTask(const void* from, void* to, size_t size) {
  return {.target = static_cast<float*>(to),
          .source = from,
          .size = static_cast<uint32_t>(size),
          .parts = TilesIn(size)};
}

// Calls visit(chain) for the moves to each destination, which keep their order.
template <class Visit>
void ForEachChain(std::span<const Move> moves, const Visit& visit) {
  std::vector<Move> sorted(moves.begin(), moves.end());
  std::erase_if(sorted, [](const Move& move) { return move.size == 0; });
  const auto before = [](const Move& a, const Move& b) { return std::less<>()(a.to, b.to); };
  std::stable_sort(sorted.begin(), sorted.end(), before);
  for (auto first = sorted.begin(); first != sorted.end();) {
    const auto end =
        std::find_if(first, sorted.end(), [&](const Move& move) { return move.to != first->to; });
    visit(std::span<const Move>(first, end));
    first = end;
  }
}

void AddChain(std::span<const Move> chain, Pipeline& pipeline) {
  ForEachTaskSpan(chain.front().size, [&](size_t offset, uint32_t size) {
    const size_t bytes = chain.size() * sizeof(const float*);
    pipeline.MakeRoom(bytes, 0);
    const Pipeline::InputSlot list = pipeline.Input(bytes);
    auto* addend = reinterpret_cast<const float**>(list.host);
    for (const Move& move : chain) *addend++ = move.from + offset;
    pipeline.Add({.target = chain.front().to + offset,
                  .source = list.device,
                  .size = size,
                  .count = static_cast<uint32_t>(chain.size()),
                  .parts = TilesIn(size)});
  });
}

}  // namespace

Pipeline::Deliver AddTo(std::vector<SquareSums>& totals) {
  return [&totals](size_t tag, const std::byte* output, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += sizeof(SquareSums)) {
      SquareSums part;
      std::memcpy(&part, output + offset, sizeof(part));
      totals[tag] += part;
    }
  };
}

GpuBackend::GpuBackend(std::unique_ptr<Device> device, Kernels kernels)
    : device_(std::move(device)),
      kernels_(kernels),
      name_(device_->name()),
      transfer_pool_(*device_),
      traits_{.wants_whole_batches = true,
              .reads_narrow_gradients = true,
              .device_bytes = device_->FreeBytes()} {}

void GpuBackend::Upload(void* to, size_t bytes, const FillBytes& fill) const {
  Pipeline pipeline(transfer_pool_, kernels_.copy);
  for (size_t offset = 0; offset < bytes; offset += kUploadWindowBytes) {
    const size_t size = std::min(kUploadWindowBytes, bytes - offset);
    fill(offset, {pipeline.Input(size).host, size});
    pipeline.SendInputTo(static_cast<std::byte*>(to) + offset);
  }
  pipeline.Drain();
}

void GpuBackend::Scatter(std::span<float* const> rows, size_t width, const FillRow& fill) const {
  Pipeline pipeline(transfer_pool_, kernels_.copy);
  for (size_t i = 0; i < rows.size(); ++i) {
    pipeline.MakeRoom(width * sizeof(float), 0);
    const Pipeline::InputSlot row = pipeline.Input(width * sizeof(float));
    fill(i, {reinterpret_cast<float*>(row.host), width});
    pipeline.Add(CopyTask(row.device, rows[i], width));
  }
  pipeline.Drain();
}

void GpuBackend::Gather(std::span<const float* const> rows, size_t width,
                        const TakeRow& take) const {
  Pipeline pipeline(transfer_pool_, kernels_.copy,
                    [&](size_t i, const std::byte* row, size_t /*bytes*/) {
                      take(i, {reinterpret_cast<const float*>(row), width});
                    });
  for (size_t i = 0; i < rows.size(); ++i) {
    pipeline.MakeRoom(0, width * sizeof(float));
    pipeline.Add(CopyTask(rows[i], pipeline.Output(width * sizeof(float), i), width));
  }
  pipeline.Drain();
}

// One team adds all of a destination's addends, so there are no atomics and the order is fixed.
void GpuBackend::Add(std::span<const Move> moves) const {
  Pipeline pipeline(transfer_pool_, kernels_.add);
  ForEachChain(moves, [&](std::span<const Move> chain) {
    for (; chain.size() > kMaxAddendsPerTask; chain = chain.subspan(kMaxAddendsPerTask)) {
      AddChain(chain.first(kMaxAddendsPerTask), pipeline);
      pipeline.Drain();
    }
    AddChain(chain, pipeline);
  });
  pipeline.Drain();
}

void GpuBackend::Copy(std::span<const Move> moves) const {
  Pipeline pipeline(transfer_pool_, kernels_.copy);
  ForEachChain(moves, [&](std::span<const Move> chain) {
    const Move& last = chain.back();
    ForEachTaskSpan(last.size, [&](size_t offset, uint32_t size) {
      pipeline.MakeRoom(0, 0);
      pipeline.Add(CopyTask(last.from + offset, last.to + offset, size));
    });
  });
  pipeline.Drain();
}

std::vector<double> GpuBackend::SumSquares(std::span<const Run> runs) const {
  std::vector<SquareSums> totals(runs.size());
  Pipeline pipeline(transfer_pool_, kernels_.squares, AddTo(totals));
  for (size_t i = 0; i < runs.size(); ++i) {
    ForEachTaskSpan(runs[i].size, [&](size_t offset, uint32_t size) {
      const size_t bytes = TilesIn(size) * sizeof(SquareSums);
      pipeline.MakeRoom(0, bytes);
      pipeline.Add({.source = (runs[i].values + offset).data,
                    .side = pipeline.Output(bytes, i),
                    .size = size,
                    .parts = TilesIn(size),
                    .format = runs[i].values.format});
    });
  }
  pipeline.Drain();
  std::vector<double> sums(runs.size());
  for (size_t i = 0; i < runs.size(); ++i) sums[i] = totals[i].first;
  return sums;
}

}  // namespace paramd::kernels::cuda
