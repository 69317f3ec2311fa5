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

}  // namespace

absl::StatusOr<MemoryPool::Reservation> MemoryPool::Reserve(int64_t bytes, const char* purpose,
                                                            int64_t spare_bytes) {
  {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(MakeRoom(bytes + spare_bytes, purpose));
    used_bytes_ += bytes;
  }
  return Reservation(this, bytes);
}

absl::StatusOr<std::shared_ptr<const Pages>> MemoryPool::Borrow(int64_t bytes,
                                                                const char* purpose) {
  const int64_t rounded = SizeClass(bytes);
  Pages pages;
  {
    const absl::MutexLock lock(&mu_);
    // The newest is the likeliest to be in cache.
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Pages& idle) {
      const auto size = static_cast<int64_t>(idle.bytes());
      return size >= bytes && size <= rounded;
    });
    if (found != idle_.rend()) {
      pages = std::move(*found);
      idle_.erase(std::next(found).base());
      idle_bytes_ -= static_cast<int64_t>(pages.bytes());
    } else {
      // Near the limit, rounding up could be what refuses a push.
      const int64_t size = used_bytes_ + 2 * rounded <= limit_bytes_ ? rounded : bytes;
      PARAMD_RETURN_IF_ERROR(MakeRoom(size, purpose));
      pages = Pages(size);
    }
    used_bytes_ += static_cast<int64_t>(pages.bytes());
  }
  return std::shared_ptr<const Pages>(new Pages(std::move(pages)), [this](Pages* borrowed) {
    GiveBack(std::move(*std::unique_ptr<Pages>(borrowed)));
  });
}

void MemoryPool::GiveBack(Pages pages) {
  const absl::MutexLock lock(&mu_);
  used_bytes_ -= static_cast<int64_t>(pages.bytes());
  idle_bytes_ += static_cast<int64_t>(pages.bytes());
  idle_.push_back(std::move(pages));
  if (idle_.size() > kMaxIdleBuffers) FreeOldestIdle();
}

void MemoryPool::Adjust(int64_t bytes) {
  const absl::MutexLock lock(&mu_);
  used_bytes_ += bytes;
}

void MemoryPool::Trim() {
  const absl::MutexLock lock(&mu_);
  while (!idle_.empty()) FreeOldestIdle();
}

int64_t MemoryPool::used_bytes() const {
  const absl::MutexLock lock(&mu_);
  return used_bytes_;
}

absl::Status MemoryPool::MakeRoom(int64_t bytes, const char* purpose) {
  if (bytes > 0 && bytes > limit_bytes_ - used_bytes_) {
    return Exhausted("%s needs %s more memory, but %s of the limit of %s is in use", purpose,
                     FormatBytes(bytes), FormatBytes(used_bytes_), FormatBytes(limit_bytes_));
  }
  while (!idle_.empty() && used_bytes_ + idle_bytes_ + bytes > limit_bytes_) FreeOldestIdle();
  return absl::OkStatus();
}

void MemoryPool::FreeOldestIdle() {
  idle_bytes_ -= static_cast<int64_t>(idle_.front().bytes());
  idle_.pop_front();
}

}  // namespace paramd::server
