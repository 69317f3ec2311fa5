#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/log_frames.h"
#include "server/step/call.h"

namespace paramd::server {

// Appends frames to a step log. Callers only copy them into buffers. A thread of its own writes
// those and syncs, so one sync covers all that was appended during the last. Thread-safe.
class LogWriter {
 public:
  struct Frame {
    FramePrefix::Kind kind;
    int64_t part;
    std::vector<std::string_view> payload;
  };

  // Called on the writer's thread, first when the log has been opened or could not be. An error
  // means that what has been appended will never be synced.
  using Report = std::function<void(const absl::StatusOr<peer::Notice::Durable>&)>;
  using MakeFolder = std::function<absl::Status()>;

  // For the records after `position`. It tries to open their segment until it can.
  LogWriter(LogPlace place, int64_t position, MakeFolder make_folder, Report report);
  ~LogWriter() { Close(); }
  // Drops what is not written yet. No report follows. For one thread.
  void Close();

  // For a part that is not committed yet: waits while the disk is behind, and fails with
  // UNAVAILABLE if the log cannot take so many more bytes.
  absl::Status AwaitRoom(int64_t bytes, const Call& call);
  // Never waits for the disk. `completes` is the position of a record that these frames end.
  void Append(std::span<const Frame> frames, std::optional<int64_t> completes = std::nullopt);
  // Keeps the segments from here on until the part has been released.
  void Pin(int64_t part);
  void Release(int64_t part);
  // For the records after `position`.
  void BeginSegment(int64_t position);
  void RequestReport();
  // Leaves room for a checkpoint of this size, but no more room than the log takes.
  void SetCheckpointBytes(int64_t bytes);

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
  Usage usage() const;

 private:
  struct FreeAligned {
    void operator()(char* data) const;
  };
  using Memory = std::unique_ptr<char, FreeAligned>;

  // Whole disk blocks of one segment, unless it is the last in the queue.
  struct Buffer {
    Memory data;
    LogOffset place;
    size_t size = 0;
  };

  // These need `mu_`.
  void SetAside(size_t bytes);
  void Put(std::string_view bytes);
  void Put(const Frame& frame);
  void Seal();
  void StartSegment(int64_t position);
  bool HasWork() const;
  bool DiskHasRoom(int64_t bytes);
  absl::Status Fault() const;

  void Run();
  absl::Status OpenSegment(int64_t start);
  // Of one segment.
  absl::Status Write(std::span<const Buffer> buffers);
  absl::Status WriteAndFree(std::span<Buffer> buffers);
  // Returns false once the log is closed.
  absl::StatusOr<bool> WriteQueued();
  absl::Status ShrinkWhileIdle();
  void Tell();

  const LogPlace place_;
  const MakeFolder make_folder_;
  const Report report_;

  mutable absl::Mutex mu_;
  bool closed_ = false;
  // Why the first segment could not be opened yet, or why writing has stopped.
  absl::Status fault_;
  bool is_open_ = false;
  std::vector<Buffer> queue_;
  // Whether the last in the queue takes more bytes.
  bool tail_is_open_ = false;
  std::vector<Memory> idle_;
  // Appended, but not written.
  int64_t backlog_ = 0;
  LogOffset end_;
  std::map<int64_t, LogOffset> pins_;
  int64_t complete_;
  int64_t synced_;
  bool must_report_ = false;
  Usage usage_;
  int64_t checkpoint_bytes_ = 0;
  int64_t reports_ = 0;
  // When it is next found idle, and how often it has been since the last part.
  absl::Time idle_at_;
  int times_idle_ = 0;
  absl::Duration waited_;
  absl::Time waited_until_;

  // What may be appended before the disk is looked at again, and until when.
  int64_t room_ = 0;
  absl::Time room_until_;
  // What was refused for want of room, until there is room for it.
  int64_t lacking_bytes_ = 0;
  // Only the writer's thread changes these.
  std::optional<File> file_;
  int64_t file_start_ = -1;
  // The file's size when it was opened.
  int64_t recycled_bytes_ = 0;

  // Only the writer's thread touches these.
  int64_t written_ = 0;
  int64_t unsynced_ = 0;

  std::thread thread_;
};

}  // namespace paramd::server
