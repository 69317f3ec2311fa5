#include "server/checkpoint/log_writer.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <new>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {
namespace {

constexpr size_t kBufferBytes = size_t{1} << 20;
constexpr int64_t kMaxBacklogBytes = int64_t{16} << 20;
// When the logs of all jobs together have more buffers than this, each makes do with a few.
constexpr int kManyBuffers = 32;
constexpr size_t kFewBuffers = 2;
constexpr int64_t kEarlyWriteBytes = int64_t{64} << 10;
// Syncing while a large part still arrives leaves little for the sync that its writer waits for.
constexpr int64_t kEarlySyncBytes = int64_t{4} << 20;
// Left to the records of what has been staged, and to the small files that a recovery writes.
constexpr int64_t kDiskMarginBytes = int64_t{256} << 10;
constexpr absl::Duration kRoomLifetime = absl::Milliseconds(100);
constexpr absl::Duration kRetryInterval = absl::Milliseconds(250);
constexpr absl::Duration kIdleTime = absl::Seconds(2);
// A job that has had no write for so long may be finished. It takes two checkpoints to trim all of
// its log, and the last trimming leaves a spare.
constexpr absl::Duration kFinishedTime = absl::Seconds(60);
constexpr int kMaxTimesIdle = 3;
constexpr std::array<char, kDiskBlockBytes> kZeros{};

std::atomic<int> buffers_in_process = 0;

// Small enough to add to.
int64_t FreeBytes(const File& file) { return std::min(file.FreeDiskBytes(), int64_t{1} << 60); }

// The writer's thread runs for microseconds, and the disk idles while it waits for a core. Linux
// 6.12 and later let a thread with a shorter time slice go first. Its share stays the same.
void AskForShortTimeSlices() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_nanos, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  attributes.runtime_nanos = 100'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

void LogWriter::FreeAligned::operator()(char* data) const {
  --buffers_in_process;
  operator delete (data, std::align_val_t{kDiskBlockBytes});
}

LogWriter::LogWriter(LogPlace place, int64_t position, MakeFolder make_folder, Report report)
    : place_(std::move(place)),
      make_folder_(std::move(make_folder)),
      report_(std::move(report)),
      complete_(position),
      synced_(position),
      idle_at_(absl::Now() + kFinishedTime) {
  StartSegment(position);
  thread_ = std::thread([this] { Run(); });
}

void LogWriter::Close() {
  {
    const absl::MutexLock lock(&mu_);
    closed_ = true;
  }
  if (thread_.joinable()) thread_.join();
  const absl::MutexLock lock(&mu_);
  queue_.clear();
  idle_.clear();
  file_.reset();
}

absl::Status LogWriter::AwaitRoom(int64_t bytes, const Call& call) {
  const absl::MutexLock lock(&mu_);
  idle_at_ = absl::Now() + kFinishedTime;
  times_idle_ = 0;
  const auto is_ready = [this] {
    const int64_t most =
        buffers_in_process > kManyBuffers ? int64_t{kFewBuffers * kBufferBytes} : kMaxBacklogBytes;
    return closed_ || !fault_.ok() || (is_open_ && backlog_ < most);
  };
  if (!is_ready()) {
    const absl::Time began = absl::Now();
    const absl::Status status = call.Await(mu_, is_ready, [] { return "the disk of the log"; });
    // Writers that wait side by side count once.
    const absl::Time now = absl::Now();
    waited_ += now - std::max(began, std::exchange(waited_until_, now));
    PARAMD_RETURN_IF_ERROR(status);
  }
  if (closed_) return absl::UnavailableError("the job has ended on this shard");
  // A write that is refused here changes nothing, while one that fails later costs a recovery.
  if (fault_.ok() && DiskHasRoom(bytes)) {
    room_ -= bytes + int64_t{kDiskBlockBytes};
    usage_.free_bytes -= bytes;
    return absl::OkStatus();
  }
  if (fault_.ok()) must_report_ |= std::exchange(lacking_bytes_, bytes) == 0;
  return absl::UnavailableError(absl::StrCat("the log cannot be written: ", Fault().message()));
}

bool LogWriter::DiskHasRoom(int64_t bytes) {
  if (bytes <= room_ && absl::Now() < room_until_) return true;
  const auto measure = [&] {
    const int64_t unused = file_start_ == end_.segment ? recycled_bytes_ - end_.byte : 0;
    usage_.free_bytes = FreeBytes(*file_);
    const int64_t kept_free =
        kDiskMarginBytes + std::min(usage_.earlier_bytes + end_.byte, checkpoint_bytes_);
    return usage_.free_bytes + std::max<int64_t>(unused, 0) - backlog_ - kept_free;
  };
  room_ = measure();
  if (bytes > room_) {
    RemoveFile(SparePath(place_)).IgnoreError();
    usage_.earlier_bytes = LogBytesBefore(place_, end_.segment);
    room_ = measure();
  }
  room_until_ = absl::Now() + kRoomLifetime;
  return bytes <= room_;
}

absl::Status LogWriter::Fault() const {
  if (!fault_.ok() || lacking_bytes_ == 0) return fault_;
  return Exhausted("No space left on the disk of %s", QuotePath(place_.folder));
}

// Before anything is put, so that a refusal of memory leaves no half of a frame.
void LogWriter::SetAside(size_t bytes) {
  while (idle_.size() <= bytes / kBufferBytes + 1) {
    Memory memory(
        static_cast<char*>(operator new (kBufferBytes, std::align_val_t{kDiskBlockBytes})));
    ++buffers_in_process;
    idle_.insert(idle_.begin(), std::move(memory));
  }
}

void LogWriter::Put(std::string_view bytes) {
  while (!bytes.empty()) {
    if (!tail_is_open_) {
      queue_.push_back({std::move(idle_.back()), end_});
      idle_.pop_back();
    }
    Buffer& tail = queue_.back();
    const size_t count = std::min(bytes.size(), kBufferBytes - tail.size);
    std::memcpy(tail.data.get() + tail.size, bytes.data(), count);
    bytes.remove_prefix(count);
    tail.size += count;
    tail_is_open_ = tail.size < kBufferBytes;
    end_.byte += static_cast<int64_t>(count);
    backlog_ += static_cast<int64_t>(count);
  }
}

void LogWriter::Put(const Frame& frame) {
  const FramePrefix prefix = FramePrefix::For(frame.kind, frame.part, frame.payload, end_);
  SetAside(prefix.length);
  Put(prefix.bytes());
  for (const std::string_view run : frame.payload) Put(run);
}

// No block is written twice, so a write that is torn cannot harm what was synced before it.
void LogWriter::Seal() {
  if (end_.byte % kDiskBlockBytes != 0) {
    const size_t bytes = -(end_.byte + sizeof(FramePrefix)) % kDiskBlockBytes;
    Put(Frame{FramePrefix::kPadding, 0, {{kZeros.data(), bytes}}});
  }
  tail_is_open_ = false;
}

void LogWriter::Append(std::span<const Frame> frames, std::optional<int64_t> completes) {
  const absl::MutexLock lock(&mu_);
  if (closed_) return;
  for (const Frame& frame : frames) Put(frame);
  complete_ = completes.value_or(complete_);
}

void LogWriter::Pin(int64_t part) {
  const absl::MutexLock lock(&mu_);
  pins_.emplace(part, end_);
}

void LogWriter::Release(int64_t part) {
  const absl::MutexLock lock(&mu_);
  pins_.erase(part);
}

void LogWriter::StartSegment(int64_t position) {
  LogOffset first_needed{position, kDiskBlockBytes};
  for (const auto& [part, pin] : pins_) first_needed = std::min(first_needed, pin);
  SetAside(kDiskBlockBytes);
  end_ = {position, 0};
  usage_.write_time = absl::ZeroDuration();
  Put(EncodeSegmentHeader(position, first_needed));
  Seal();
}

void LogWriter::BeginSegment(int64_t position) {
  const absl::MutexLock lock(&mu_);
  if (closed_ || position == end_.segment) return;
  Seal();
  StartSegment(position);
}

void LogWriter::RequestReport() {
  const absl::MutexLock lock(&mu_);
  must_report_ = true;
}

void LogWriter::SetCheckpointBytes(int64_t bytes) {
  const absl::MutexLock lock(&mu_);
  checkpoint_bytes_ = bytes;
}

LogWriter::Usage LogWriter::usage() const {
  const absl::MutexLock lock(&mu_);
  Usage usage = usage_;
  usage.bytes = end_.byte;
  return usage;
}

absl::Status LogWriter::OpenSegment(int64_t start) {
  if (is_open_) {
    if (recycled_bytes_ > written_) PARAMD_RETURN_IF_ERROR(file_->Truncate(written_));
    PARAMD_RETURN_IF_ERROR(file_->SyncData());
  }
  const Path path = SegmentPath(place_, start);
  const bool is_recycled = Rename(SparePath(place_), path).ok();
  PARAMD_ASSIGN_OR_RETURN(File file, is_recycled ? File::Overwrite(path) : File::Create(path));
  PARAMD_RETURN_IF_ERROR(SyncFolder(place_.folder));
  PARAMD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  const int64_t free_bytes = FreeBytes(file);
  const int64_t earlier_bytes = LogBytesBefore(place_, start);
  file.BypassCache();
  const absl::MutexLock lock(&mu_);
  file_ = std::move(file);
  file_start_ = start;
  recycled_bytes_ = size;
  usage_.free_bytes = free_bytes;
  usage_.earlier_bytes = earlier_bytes;
  must_report_ |= is_open_;
  return absl::OkStatus();
}

absl::Status LogWriter::Write(std::span<const Buffer> buffers) {
  const LogOffset place = buffers.front().place;
  if (place.byte == 0) PARAMD_RETURN_IF_ERROR(OpenSegment(place.segment));
  std::vector<std::string_view> runs;
  for (const Buffer& buffer : buffers) runs.emplace_back(buffer.data.get(), buffer.size);
  PARAMD_RETURN_IF_ERROR(file_->WriteAt(place.byte, runs));
  written_ = buffers.back().place.byte + static_cast<int64_t>(buffers.back().size);
  unsynced_ += written_ - place.byte;
  return absl::OkStatus();
}

absl::Status LogWriter::WriteAndFree(std::span<Buffer> buffers) {
  const absl::Time began = absl::Now();
  PARAMD_RETURN_IF_ERROR(Write(buffers));
  const absl::MutexLock lock(&mu_);
  if (buffers.front().size >= kBufferBytes / 2) usage_.write_time += absl::Now() - began;
  for (Buffer& buffer : buffers) {
    backlog_ -= static_cast<int64_t>(buffer.size);
    if (buffers_in_process <= kManyBuffers || idle_.size() < kFewBuffers) {
      idle_.push_back(std::move(buffer.data));
    }
    buffer.data.reset();
  }
  return absl::OkStatus();
}

bool LogWriter::HasWork() const {
  return closed_ || must_report_ || complete_ > synced_ || backlog_ >= kEarlyWriteBytes ||
         end_.segment != file_start_;
}

absl::StatusOr<bool> LogWriter::WriteQueued() {
  int64_t complete = 0;
  std::vector<Buffer> buffers;
  {
    const absl::MutexLock lock(&mu_);
    const absl::Duration patience = lacking_bytes_ > 0 ? kRetryInterval : kIdleTime;
    if (!mu_.AwaitWithTimeout(absl::Condition(this, &LogWriter::HasWork), patience)) idle_.clear();
    if (closed_) return false;
    if (lacking_bytes_ > 0 && DiskHasRoom(lacking_bytes_)) {
      lacking_bytes_ = 0;
      must_report_ = true;
    }
    complete = complete_;
    Seal();
    buffers = std::exchange(queue_, {});
  }
  // Many at once, since this thread may have to wait for a core after each write.
  for (auto first = buffers.begin(); first != buffers.end();) {
    const auto end = std::find_if(first + 1, buffers.end(),
                                  [](const Buffer& one) { return one.place.byte == 0; });
    PARAMD_RETURN_IF_ERROR(WriteAndFree({std::exchange(first, end), end}));
  }
  mu_.Lock();
  const bool is_ahead_of_callers = !HasWork();
  mu_.Unlock();
  // After a failed sync the kernel may have dropped the pages, so a later success means nothing.
  if (complete > synced_ || (is_ahead_of_callers && unsynced_ >= kEarlySyncBytes)) {
    PARAMD_RETURN_IF_ERROR(file_->SyncData());
    unsynced_ = 0;
  }
  mu_.Lock();
  const bool has_news = std::exchange(must_report_, false) || complete > synced_;
  synced_ = complete;
  const bool is_idle = times_idle_ < kMaxTimesIdle && absl::Now() > idle_at_;
  mu_.Unlock();
  if (has_news) Tell();
  if (is_idle) PARAMD_RETURN_IF_ERROR(ShrinkWhileIdle());
  return true;
}

absl::Status LogWriter::ShrinkWhileIdle() {
  RemoveFile(SparePath(place_)).IgnoreError();
  if (recycled_bytes_ > written_) PARAMD_RETURN_IF_ERROR(file_->Truncate(written_));
  const int64_t earlier_bytes = LogBytesBefore(place_, file_start_);
  mu_.Lock();
  recycled_bytes_ = 0;
  idle_at_ = absl::Now() + kFinishedTime;
  usage_.earlier_bytes = earlier_bytes;
  usage_.is_idle = ++times_idle_ < kMaxTimesIdle;
  mu_.Unlock();
  Tell();
  const absl::MutexLock lock(&mu_);
  usage_.is_idle = false;
  return absl::OkStatus();
}

void LogWriter::Tell() {
  peer::Notice::Durable durable;
  {
    const absl::MutexLock lock(&mu_);
    durable.set_number(++reports_);
    durable.set_position(synced_);
    durable.set_fault(std::string(Fault().message()));
    durable.set_waited_seconds(absl::ToDoubleSeconds(waited_));
  }
  report_(durable);
}

void LogWriter::Run() {
  AskForShortTimeSlices();
  mu_.Lock();
  const Buffer header = std::move(queue_.front());
  queue_.erase(queue_.begin());
  backlog_ -= static_cast<int64_t>(header.size);
  mu_.Unlock();
  // Nothing is committed before the log is open, so the job can wait for its disk and be read.
  while (!is_open_) {
    const absl::Status status = Contained([&] {
      PARAMD_RETURN_IF_ERROR(make_folder_());
      PARAMD_RETURN_IF_ERROR(Write({&header, 1}));
      return file_->SyncData();
    });
    mu_.Lock();
    const bool has_news = std::exchange(fault_, status) != status || status.ok();
    is_open_ = status.ok();
    mu_.Unlock();
    if (has_news) Tell();
    const absl::MutexLock lock(&mu_);
    if (!is_open_ && mu_.AwaitWithTimeout(absl::Condition(&closed_), kRetryInterval)) return;
  }
  const absl::Status status = Contained([&] {
    for (bool goes_on = true; goes_on;) {
      PARAMD_ASSIGN_OR_RETURN(goes_on, WriteQueued());
    }
    return absl::OkStatus();
  });
  if (status.ok()) return;
  mu_.Lock();
  fault_ = status;
  mu_.Unlock();
  report_(status);
}

}  // namespace paramd::server
