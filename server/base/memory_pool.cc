#include "server/base/memory_pool.h"

#include <algorithm>
#include <bit>

#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxIdleBuffers = 64;
// Code, stacks and messages in transit.
constexpr int64_t kProcessBytes = int64_t{128} << 20;
// Copies take at most this fraction of the limit.
constexpr int64_t kCopyShare = 4;
// And the cache this.
constexpr int64_t kCacheShare = 2;
// Rows that can go to disk leave this fraction to writes side by side, and to copies.
constexpr int64_t kSlackShare = 8;
// The index leaves this fraction of the host's limit to staging, so that rows can still be written.
constexpr int64_t kHostStagingShare = 8;

// Well within what the default limit leaves of the machine.
constexpr int64_t kOverdraftShare = 16;
constexpr int64_t kLeastOverdraftBytes = int64_t{8} << 20;

// Rounds up by at most an eighth, so that pushes of about the same size share buffers.
int64_t SizeClass(int64_t bytes) {
  const auto grain = std::max<int64_t>(
      static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / 8, 256);
  return (bytes + grain - 1) / grain * grain;
}

int64_t SizeOf(const kernels::Memory& memory) { return static_cast<int64_t>(memory.bytes()); }
int64_t SizeOf(const std::vector<float>& values) {
  return std::ssize(values) * int64_t{sizeof(float)};
}

}  // namespace

MemoryPool::MemoryPool(const kernels::Backend& backend, int64_t limit_bytes,
                       int64_t host_limit_bytes)
    : backend_(backend),
      limit_bytes_(limit_bytes),
      host_limit_bytes_(host_limit_bytes),
      comfort_bytes_(limit_bytes - std::min(limit_bytes / 2, kProcessBytes + limit_bytes / 16)) {}

absl::StatusOr<MemoryPool::Reservation> MemoryPool::Reserve(int64_t bytes,
                                                            const std::string& purpose,
                                                            int64_t spare_bytes,
                                                            int64_t index_bytes) {
  const int64_t most_index =
      host_limit_bytes_ - host_limit_bytes_ / kCopyShare - host_limit_bytes_ / kHostStagingShare;
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(CheckHost(index_bytes, most_index, purpose));
  PARAMD_RETURN_IF_ERROR(MakeRoom(bytes + spare_bytes, UsedOrClaimed(), purpose));
  return Reservation(this, lasting_, bytes, index_bytes);
}

MemoryPool::Reservation MemoryPool::Claim(int64_t bytes) {
  const absl::MutexLock lock(&mu_);
  return {this, claimed_, bytes};
}

absl::StatusOr<MemoryPool::Reservation> MemoryPool::Stage(int64_t bytes, const std::string& purpose,
                                                          bool frees_more) {
  const absl::MutexLock lock(&mu_);
  const int64_t least_limit = std::min(limit_bytes_, host_limit_bytes_);
  if (frees_more && bytes <= std::max(kLeastOverdraftBytes, least_limit / kOverdraftShare)) {
    return Reservation(this, staged_, bytes, bytes);
  }
  PARAMD_RETURN_IF_ERROR(
      CheckHost(bytes, host_limit_bytes_ - host_limit_bytes_ / kCopyShare, purpose));
  PARAMD_RETURN_IF_ERROR(MakeRoom(bytes, Used(), purpose));
  return Reservation(this, staged_, bytes, bytes);
}

std::optional<MemoryPool::Reservation> MemoryPool::TryCopy(int64_t bytes) {
  const absl::MutexLock lock(&mu_);
  if (copied_ + bytes > std::min(limit_bytes_, host_limit_bytes_) / kCopyShare ||
      UsedOrClaimed() + bytes > comfort_bytes_ || !MakeRoom(bytes, Used(), "").ok()) {
    return std::nullopt;
  }
  return Reservation(this, copied_, bytes);
}

std::shared_ptr<const MemoryPool::Cached> MemoryPool::TryCache(std::vector<float> values) {
  const int64_t bytes = SizeOf(values);
  const auto kept = std::make_shared<const std::vector<float>>(std::move(values));
  uint64_t number = 0;
  {
    const absl::MutexLock lock(&mu_);
    if (cached_ + bytes > limit_bytes_ / kCacheShare ||
        on_host_ + bytes > host_limit_bytes_ / kCacheShare ||
        UsedOrClaimed() + bytes > comfort_bytes_ || !MakeRoom(bytes, Used(), "").ok()) {
      return nullptr;
    }
    cache_[number = ++last_cached_] = kept;
    cached_ += bytes;
    on_host_ += bytes;
  }
  return {new Cached(kept), [this, number](const Cached* cached) {
            delete cached;
            {
              const absl::MutexLock lock(&mu_);
              Uncache(number);
            }
            freed_.NotifyAll();
          }};
}

void MemoryPool::Uncache(uint64_t number) {
  const auto entry = cache_.extract(number);
  if (entry.empty()) return;
  cached_ -= SizeOf(*entry.mapped());
  on_host_ -= SizeOf(*entry.mapped());
}

int64_t MemoryPool::FreeCached(int64_t bytes) {
  const int64_t before = cached_;
  while (bytes <= before && before - cached_ < bytes) Uncache(cache_.begin()->first);
  return before - cached_;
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
      if (UsedOrClaimed() + 2 * rounded <= limit_bytes_) bytes = rounded;
      PARAMD_RETURN_IF_ERROR(MakeRoom(bytes, Used(), purpose));
    }
    reservation = Reservation(this, staged_, bytes);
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
  {
    const absl::MutexLock lock(&mu_);
    staged_ -= SizeOf(memory);
    idle_bytes_ += SizeOf(memory);
    idle_.push_back(std::move(memory));
    if (idle_.size() > kMaxIdleBuffers) FreeOldestIdle();
  }
  freed_.NotifyAll();
}

void MemoryPool::Release(int64_t& account, int64_t bytes, int64_t host_bytes) {
  {
    const absl::MutexLock lock(&mu_);
    account -= bytes;
    on_host_ -= host_bytes;
  }
  freed_.NotifyAll();
}

std::shared_ptr<const void> MemoryPool::AnnounceRelease() {
  ++announced_releases_;
  return {this, [this](const void* /*pool*/) {
            if (--announced_releases_ == 0) releases_done_.NotifyAll();
          }};
}

Task<absl::Status> MemoryPool::AwaitAnnouncedReleases(const Call& call) const {
  co_return co_await call.Await(
      releases_done_, [this] { return !has_announced_releases(); },
      [] { return "the memory of a job that has ended"; });
}

void MemoryPool::Trim() {
  const absl::MutexLock lock(&mu_);
  while (!idle_.empty()) FreeOldestIdle();
}

int64_t MemoryPool::used_bytes() const {
  const absl::MutexLock lock(&mu_);
  return Used();
}

int64_t MemoryPool::slack_bytes() const {
  const absl::MutexLock lock(&mu_);
  return comfort_bytes_ - lasting_ - claimed_ - copied_ - cached_;
}

int64_t MemoryPool::RowShare(int64_t row_bytes) const {
  const absl::MutexLock lock(&mu_);
  const int64_t others = lasting_ + claimed_ + cached_ - row_bytes;
  // Beside a large dense model they still get half of what is left.
  return std::max(comfort_bytes_ - comfort_bytes_ / kSlackShare - others,
                  (limit_bytes_ - others) / 2);
}

int64_t MemoryPool::Shortfall(int64_t bytes, bool is_staged) const {
  const absl::MutexLock lock(&mu_);
  return (is_staged ? Used() : UsedOrClaimed()) + bytes - limit_bytes_;
}

bool MemoryPool::CopiesAreInTheWay(int64_t bytes) const {
  const absl::MutexLock lock(&mu_);
  const int64_t missing = Used() + bytes - limit_bytes_;
  return missing > 0 && missing <= copied_;
}

absl::Status MemoryPool::MakeRoom(int64_t bytes, int64_t taken, const std::string& purpose) {
  if (bytes > 0 && bytes > limit_bytes_ - taken)
    taken -= FreeCached(bytes - (limit_bytes_ - taken));
  if (bytes > 0 && bytes > limit_bytes_ - taken) {
    return Exhausted("%s needs %s more memory, but %s of the limit of %s is in use", purpose,
                     FormatBytes(bytes), FormatBytes(taken), FormatBytes(limit_bytes_));
  }
  while (!idle_.empty() && Used() + idle_bytes_ + bytes > comfort_bytes_) FreeOldestIdle();
  return absl::OkStatus();
}

absl::Status MemoryPool::CheckHost(int64_t bytes, int64_t most, const std::string& purpose) {
  if (bytes <= 0 || bytes <= most - on_host_ || FreeCached(bytes - (most - on_host_)) > 0)
    return absl::OkStatus();
  return Exhausted(
      "%s needs %s more host memory for the ids of rows, but %s is in use, and they may take %s of "
      "the machine's or cgroup's memory",
      purpose, FormatBytes(bytes), FormatBytes(on_host_), FormatBytes(most));
}

void MemoryPool::FreeOldestIdle() {
  idle_bytes_ -= SizeOf(idle_.front());
  idle_.pop_front();
}

}  // namespace paramd::server
