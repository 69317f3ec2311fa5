#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "common/base/file_system.h"
#include "server/log/log_segments.h"
#include "server/records/records.h"

// The bytes of a log's segment: a header of one disk block, then frames.
namespace paramd::server {

// A place in the log of one epoch.
struct LogOffset {
  bool operator<(const LogOffset& other) const {
    return std::pair(segment, byte) < std::pair(other.segment, other.byte);
  }

  // As Segment::start.
  int64_t segment = 0;
  int64_t byte = 0;
};

// `first_needed` is where the oldest part begins that a record of the segment may name.
std::string EncodeSegmentHeader(int64_t start, LogOffset first_needed);

// What each frame begins with.
struct FramePrefix {
  // The payload of all but padding is a LogFrame. Chunks stand apart so that a reader can skip
  // them.
  enum Kind : uint32_t { kMessage = 1, kChunk = 2, kPadding = 3 };

  // The checksum covers the frame's place, so what a segment held in an earlier use is no frame.
  static FramePrefix For(Kind kind, int64_t part, std::span<const std::string_view> payload,
                         LogOffset place);
  std::string_view bytes() const { return {reinterpret_cast<const char*>(this), sizeof(*this)}; }

  uint32_t length = 0;
  Kind kind = kMessage;
  // The number of the part that the frame belongs to or names. 0 if there is none.
  int64_t part = 0;
  uint64_t checksum = 0;
};

// Reads segments of either format. Not thread-safe.
class FrameReader {
 public:
  struct Frame {
    int64_t offset = 0;
    int64_t bytes = 0;
    // 0 in format 1.
    int64_t part = 0;
    bool is_chunk = false;
    // Empty for a chunk.
    peer::LogFrame message;
  };

  static absl::StatusOr<FrameReader> Open(FileSystem& files, const Segment& segment);

  void Seek(int64_t offset) { offset_ = offset; }
  // For a file that has grown.
  absl::Status UpdateSize();
  // Passes over padding. False at the end, or at a frame that is torn or corrupt.
  absl::StatusOr<bool> Next(bool checks_chunks, Frame& frame);
  // The payload of the frame there. It lasts until the next read. DATA_LOSS unless it is whole.
  absl::StatusOr<std::string_view> PayloadAt(int64_t offset);

  // Empty if the header is torn or corrupt. The segment then has no frames.
  const std::optional<LogOffset>& first_needed() const { return first_needed_; }
  // In format 1, it stopped at a frame that is there in full but wrong. No kill leaves that.
  bool found_corruption() const { return found_corruption_; }
  const OpenFile& file() const { return *file_; }
  int64_t offset() const { return offset_; }

 private:
  FrameReader(std::unique_ptr<OpenFile> file, int64_t start, int64_t size)
      : file_(std::move(file)), start_(start), size_(size) {}

  // Empty unless the frame there lies within the file.
  absl::StatusOr<std::optional<FramePrefix>> ReadPrefix(int64_t offset);
  // Whether it fits its checksum.
  absl::StatusOr<bool> ReadPayload(int64_t offset, const FramePrefix& prefix);
  int64_t PrefixBytes() const;

  std::unique_ptr<OpenFile> file_;
  int64_t start_;
  int64_t size_;
  bool is_format_1_ = false;
  std::optional<LogOffset> first_needed_;
  int64_t offset_ = 0;
  bool found_corruption_ = false;
  std::string buffer_;
  std::string_view payload_;
};

}  // namespace paramd::server
