#include "server/storage/memory_pool.h"

#include <algorithm>
#include <bit>

#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxIdleBuffers = 64;

// Rounds up by at most an eighth, so that pushes of about the same size share buffers.
int64_t SizeClass(int64_t bytes) {
  const auto grain = std::max<int64_t>(
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / 8, 256);
  return (bytes + grain - 1) / grain * grain;
}

int64_t SizeOf(const kernels::Memory& memory) { return static_cast<int64_t>(memory.bytes()); }

}  // namespace

absl::StatusOr<MemoryPool::Reservation> MemoryPool::Reserve(int64_t bytes,
                                                            const std::string& purpose,
                                                            int64_t spare_bytes) {
  {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(MakeRoom(bytes + spare_bytes, purpose));
    used_bytes_ += bytes;
  }
  return Reservation(this, bytes);
}

absl::StatusOr<kernels::Memory> MemoryPool::Allocate(size_t bytes, const std::string& purpose) {
  for (bool trimmed = false;; trimmed = true) {
    try {
      return backend_.Allocate(bytes);
    } catch (const kernels::OutOfMemory& error) {
      if (trimmed) return Exhausted("%s needs more memory, but %s", purpose, error.what());
      Trim();
    }
  }
}

absl::StatusOr<std::shared_ptr<const kernels::Memory>> MemoryPool::Borrow(
    int64_t bytes, const std::string& purpose) {
  const int64_t rounded = SizeClass(bytes);
  auto memory = std::make_unique<kernels::Memory>();
  Reservation reservation;
  {
    const absl::MutexLock lock(&mu_);
    // The newest is the likeliest to be in cache.
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const kernels::Memory& idle) {
      return SizeOf(idle) >= bytes && SizeOf(idle) <= rounded;
    });
    if (found != idle_.rend()) {
      *memory = std::move(*found);
      idle_.erase(std::next(found).base());
      bytes = SizeOf(*memory);
      idle_bytes_ -= bytes;
    } else {
      // Near the limit, rounding up could be what refuses a push.
      if (used_bytes_ + 2 * rounded <= limit_bytes_) bytes = rounded;
      PARAMD_RETURN_IF_ERROR(MakeRoom(bytes, purpose));
    }
    used_bytes_ += bytes;
    reservation = Reservation(this, bytes);
  }
  if (memory->data() == nullptr) {
    PARAMD_ASSIGN_OR_RETURN(*memory, Allocate(bytes, purpose));
  }
  // From here on GiveBack does the counting.
  reservation.pool_ = nullptr;
  return std::shared_ptr<const kernels::Memory>(
      memory.release(), [this](kernels::Memory* borrowed) {
        GiveBack(std::move(*std::unique_ptr<kernels::Memory>(borrowed)));
      });
}

void MemoryPool::GiveBack(kernels::Memory memory) {
  const absl::MutexLock lock(&mu_);
  used_bytes_ -= SizeOf(memory);
  idle_bytes_ += SizeOf(memory);
  idle_.push_back(std::move(memory));
  if (idle_.size() > kMaxIdleBuffers) FreeOldestIdle();
}

void MemoryPool::Release(int64_t bytes) {
  const absl::MutexLock lock(&mu_);
  used_bytes_ -= bytes;
}

void MemoryPool::Trim() {
  const absl::MutexLock lock(&mu_);
  while (!idle_.empty()) FreeOldestIdle();
}

int64_t MemoryPool::used_bytes() const {
  const absl::MutexLock lock(&mu_);
  return used_bytes_;
}

absl::Status MemoryPool::MakeRoom(int64_t bytes, const std::string& purpose) {
  if (bytes > 0 && bytes > limit_bytes_ - used_bytes_) {
    return Exhausted("%s needs %s more memory, but %s of the limit of %s is in use", purpose,
                     FormatBytes(bytes), FormatBytes(used_bytes_), FormatBytes(limit_bytes_));
  }
  while (!idle_.empty() && used_bytes_ + idle_bytes_ + bytes > limit_bytes_) FreeOldestIdle();
  return absl::OkStatus();
}

void MemoryPool::FreeOldestIdle() {
  idle_bytes_ -= SizeOf(idle_.front());
  idle_.pop_front();
}

}  // namespace paramd::server
