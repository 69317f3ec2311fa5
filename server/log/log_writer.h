#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/call.h"
#include "server/log/disk_budget.h"
#include "server/log/log_buffers.h"
#include "server/log/log_frames.h"

namespace paramd::server {

// Appends frames to a step log. Callers only copy them into buffers. A task in Lane::kLog writes
// those and syncs, so one sync covers all that was appended during the last. Call Close and await
// AwaitClosed before destroying it. Thread-safe.
class LogWriter {
 public:
  struct Frame {
    FramePrefix::Kind kind;
    int64_t part;
    std::vector<std::string_view> payload;
  };

  struct Usage {
    // Of the present segment.
    int64_t bytes = 0;
    // How long the disk has taken for its large writes, which tells how long it takes to read them.
    absl::Duration write_time;
    // What its disk had left when it last looked.
    int64_t free_bytes = 0;
    // Of the segments before the present one, when it last looked.
    int64_t earlier_bytes = 0;
    // Set during the report that says so.
    bool is_idle = false;
  };

  // Called in Lane::kLog with no lock held, first when the log has been opened or could not be. An
  // error means that what has been appended will never be synced.
  using Report = std::function<void(const absl::StatusOr<peer::Notice::Durable>&)>;
  using MakeFolder = std::function<absl::Status()>;

  // For the records after `position`. It tries to open their segment until it can.
  LogWriter(LogPlace place, int64_t position, Executor& executor, LogBuffers& buffers,
            MakeFolder make_folder, Report report);

  // Drops what is not written yet.
  void Close();
  // From then on it touches no file and makes no report.
  Task<absl::Status> AwaitClosed(const Call& call);

  // Fails once the log is closed or cannot be written.
  Task<absl::Status> AwaitSynced(int64_t position, const Call& call);

  // For a part that is not committed yet, in Lane::kCalls: waits while the disk is behind, and
  // fails with UNAVAILABLE if the log cannot take so many more bytes.
  Task<absl::Status> AwaitRoom(int64_t bytes, const Call& call);
  // Never waits for the disk. `completes` is the position of a record that these frames end.
  void Append(std::span<const Frame> frames, std::optional<int64_t> completes = std::nullopt);
  // Keeps the segments from here on until the part has been released.
  void Pin(int64_t part);
  void Release(int64_t part);
  // For the records after `position`.
  void BeginSegment(int64_t position);
  void RequestReport();
  // As for DiskBudget.
  void SetCheckpointBytes(int64_t bytes);
  Usage usage() const;

 private:
  // Whole disk blocks of one segment, unless it is the last in the queue.
  struct Buffer {
    LogBuffers::Memory data;
    LogOffset place;
    size_t size = 0;
  };

  void SetAside(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Put(std::string_view bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Put(const Frame& frame) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void PadBlock() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void StartSegment(int64_t position) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Whether a part need not wait for the disk, though it may be refused.
  bool IsReady() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status Fault() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Empty if the disk has to be measured first.
  std::optional<absl::Status> Admit(int64_t bytes, bool is_measured)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Task<absl::Status> AwaitBacklog(const Call& call);

  // These two are for any task in Lane::kLog. The second frees the spare if the bytes need that.
  void MeasureDisk() ABSL_LOCKS_EXCLUDED(mu_);
  void MeasureDiskFor(int64_t bytes) ABSL_LOCKS_EXCLUDED(mu_);

  // The writing task, and its parts.
  Task<> Run();
  Task<> Open(const Call& call);
  Task<absl::Status> WriteUntilClosed(const Call& call);
  // When there is something to do even if nothing is appended.
  absl::Time NextDeadline() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status OpenSegment(int64_t start);
  // Of one segment.
  absl::Status Write(std::span<const Buffer> buffers);
  absl::Status WriteAndFree(std::span<Buffer> buffers);
  absl::Status WriteQueued();
  void LookForRoom();
  absl::Status ShrinkWhileIdle();
  void SendReport() ABSL_LOCKS_EXCLUDED(mu_);
  bool is_closed() const ABSL_LOCKS_EXCLUDED(mu_);

  const LogPlace place_;
  Executor& executor_;
  LogBuffers& buffers_;
  const MakeFolder make_folder_;
  const Report report_;

  // For the writing task, for AwaitRoom and AwaitSynced, and for AwaitClosed.
  Signal has_work_;
  Signal backlog_fell_;
  Signal finished_;

  // No file is touched under it.
  mutable absl::Mutex mu_;
  bool is_closed_ ABSL_GUARDED_BY(mu_) = false;
  bool is_finished_ ABSL_GUARDED_BY(mu_) = false;
  // Why the first segment could not be opened yet, or why writing has stopped.
  absl::Status fault_ ABSL_GUARDED_BY(mu_);
  bool is_open_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<Buffer> queue_ ABSL_GUARDED_BY(mu_);
  // Whether the last in the queue takes more bytes.
  bool tail_is_open_ ABSL_GUARDED_BY(mu_) = false;
  std::vector<LogBuffers::Memory> idle_ ABSL_GUARDED_BY(mu_);
  // Appended, but not written.
  int64_t backlog_ ABSL_GUARDED_BY(mu_) = 0;
  LogOffset end_ ABSL_GUARDED_BY(mu_);
  std::map<int64_t, LogOffset> pins_ ABSL_GUARDED_BY(mu_);
  int64_t complete_ ABSL_GUARDED_BY(mu_);
  int64_t synced_ ABSL_GUARDED_BY(mu_);
  bool must_report_ ABSL_GUARDED_BY(mu_) = false;
  int64_t reports_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Duration write_time_ ABSL_GUARDED_BY(mu_);
  // When it is next found idle, and how often it has been since the last part.
  absl::Time idle_at_ ABSL_GUARDED_BY(mu_);
  int times_idle_ ABSL_GUARDED_BY(mu_) = 0;
  bool reports_idle_ ABSL_GUARDED_BY(mu_) = false;
  absl::Duration waited_ ABSL_GUARDED_BY(mu_);
  absl::Time waited_until_ ABSL_GUARDED_BY(mu_);
  DiskBudget budget_ ABSL_GUARDED_BY(mu_);
  // What was refused for want of room, until there is room for it.
  int64_t lacking_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  // For MeasureDisk: `file_`, its segment, and its size when it was opened.
  std::shared_ptr<const OpenFile> measured_file_ ABSL_GUARDED_BY(mu_);
  int64_t file_start_ ABSL_GUARDED_BY(mu_) = -1;
  int64_t recycled_bytes_ ABSL_GUARDED_BY(mu_) = 0;

  // Only the writing task touches these.
  std::shared_ptr<const OpenFile> file_;
  int64_t written_ = 0;
  int64_t unsynced_ = 0;
};

}  // namespace paramd::server
