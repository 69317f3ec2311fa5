#include "server/checkpoint/log_reader.h"

#include <algorithm>
#include <memory>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/status.h"
#include "server/checkpoint/log_frames.h"

namespace paramd::server {
namespace {

using VisitRecord = std::function<absl::Status(const LoggedRecord&)>;

// One pass over a range of a log. It joins each record to the frames of its part.
class LogWalk {
 public:
  // Without `visit` it only checks the frames.
  LogWalk(const LogPlace& place, const peer::LogRange& range, VisitRecord visit, TellProgress tell)
      : place_(place), range_(range), visit_(std::move(visit)), tell_(std::move(tell)) {}

  // The reach is at least `range.after()`.
  absl::StatusOr<peer::Verdict> Run() {
    const absl::Status status =
        range_.after() < range_.through() ? ReadSegments() : absl::OkStatus();
    // A disk that cannot read the log ends it, as corruption does.
    if (visit_ || !absl::IsDataLoss(status)) PARAMD_RETURN_IF_ERROR(status);
    if (!status.ok()) {
      verdict_.set_log_is_broken(true);
      verdict_.set_log_end(std::string(status.message()));
    }
    verdict_.set_reach(std::max(position_, range_.after()));
    return verdict_;
  }

 private:
  struct Part {
    v1::WriteHeader header;
    std::vector<std::pair<std::shared_ptr<FrameReader>, int64_t>> chunks;
  };

  absl::Status ReadSegments() {
    PARAMD_ASSIGN_OR_RETURN(std::vector<Segment> segments, ListSegments(place_.folder));
    std::erase_if(segments, [&](const Segment& segment) {
      return segment.shard != place_.shard || segment.shard_count != place_.shard_count ||
             EpochOf(segment.start) != EpochOf(range_.after());
    });
    const auto first = std::find_if(segments.rbegin(), segments.rend(), [&](const Segment& one) {
      return one.start <= range_.after();
    });
    if (first == segments.rend()) {
      verdict_.set_log_is_broken(true);
      verdict_.set_log_end(absl::StrFormat("%s, or an earlier file of that epoch, is missing",
                                           QuotePath(SegmentPath(place_, range_.after()))));
      return absl::OkStatus();
    }
    position_ = first->start;
    PARAMD_ASSIGN_OR_RETURN(const FrameReader opening, FrameReader::Open(*first));
    const LogOffset from = opening.first_needed().value_or(LogOffset{first->start});
    std::erase_if(segments, [&](const Segment& segment) { return segment.start < from.segment; });

    int64_t bytes = -from.byte;
    for (std::error_code gone; const Segment& segment : segments) {
      bytes += static_cast<int64_t>(std::filesystem::file_size(segment.path, gone));
    }
    progress_.emplace(visit_ ? "replaying the log" : "checking the log", bytes, tell_);
    const int64_t first_start = position_;
    for (const Segment& segment : segments) {
      if (position_ >= range_.through()) break;
      if (segment.start > position_) {
        verdict_.set_log_is_broken(true);
        absl::StrAppend(verdict_.mutable_log_end(), ", and the file that follows is ",
                        QuotePath(segment.path.filename()));
        break;
      }
      PARAMD_RETURN_IF_ERROR(ReadSegment(segment, from, segment.start < first_start));
    }
    return absl::OkStatus();
  }

  absl::Status ReadSegment(const Segment& segment, LogOffset from, bool only_parts) {
    PARAMD_ASSIGN_OR_RETURN(FrameReader opened, FrameReader::Open(segment));
    const auto reader = std::make_shared<FrameReader>(std::move(opened));
    // Its process may have died before syncing it, and the job is about to build on it.
    if (!visit_) PARAMD_RETURN_IF_ERROR(reader->file().Sync());
    if (segment.start == from.segment) reader->Seek(from.byte);
    begin_.reset();
    for (FrameReader::Frame frame; position_ < range_.through();) {
      PARAMD_ASSIGN_OR_RETURN(bool fits, reader->Next(/*checks_chunks=*/!visit_, frame));
      if (!fits) break;
      progress_->Add(frame.bytes);
      if (frame.is_chunk) {
        parts_[frame.part].chunks.emplace_back(reader, frame.offset);
      } else if (frame.message.has_header()) {
        parts_[frame.part] = {std::move(*frame.message.mutable_header())};
      } else if (only_parts) {
        parts_.erase(frame.part);
      } else {
        PARAMD_ASSIGN_OR_RETURN(fits, frame.message.has_begin()
                                          ? absl::StatusOr<bool>(Begin(frame))
                                          : End(*frame.message.mutable_end()));
      }
      if (!fits) {
        verdict_.set_log_is_broken(true);
        break;
      }
    }
    if (reader->found_corruption()) verdict_.set_log_is_broken(true);
    verdict_.set_log_end(absl::StrFormat("%s is cut short or corrupt at byte %d",
                                         QuotePath(segment.path), reader->offset()));
    return absl::OkStatus();
  }

  // These two say whether the frame fits those before it.
  bool Begin(FrameReader::Frame& frame) {
    if (begin_ || frame.message.begin().record().position() != position_ + 1) return false;
    begin_ = std::move(*frame.message.mutable_begin());
    part_ = frame.part;
    // Format 1's chunks follow, under the number 0.
    if (begin_->has_part()) parts_[0] = {begin_->part()};
    const auto found = parts_.find(part_);
    return part_ == 0 || position_ < range_.after() ||
           (found != parts_.end() && std::ssize(found->second.chunks) == begin_->chunks());
  }

  absl::StatusOr<bool> End(peer::LogFrame::End& end) {
    if (!begin_) return false;
    const auto part = parts_.extract(part_);
    LoggedRecord logged{.record = std::move(*begin_->mutable_record()),
                        .totals = std::move(*end.mutable_totals())};
    begin_.reset();
    if (position_++ < range_.after() || !visit_) return true;
    if (part) {
      logged.part = part.mapped().header;
      logged.read_chunks = [&](const auto& take) { return ReadChunks(part.mapped(), take); };
    }
    PARAMD_RETURN_IF_ERROR(visit_(logged));
    return true;
  }

  static absl::Status ReadChunks(const Part& part, const LoggedRecord::TakeChunk& take) {
    peer::LogFrame frame;
    MessageReader message;
    for (const auto& [reader, offset] : part.chunks) {
      PARAMD_ASSIGN_OR_RETURN(const std::string_view payload, reader->PayloadAt(offset));
      if (!message.Parse({payload}, nullptr, frame)) {
        return absl::DataLossError(absl::StrFormat("%s has no chunk at byte %d",
                                                   QuotePath(reader->file().path()), offset));
      }
      PARAMD_RETURN_IF_ERROR(take(frame.chunk(), message));
    }
    return absl::OkStatus();
  }

  const LogPlace& place_;
  const peer::LogRange& range_;
  const VisitRecord visit_;
  const TellProgress tell_;
  std::optional<ProgressLog> progress_;

  // Of the last whole record.
  int64_t position_ = 0;
  absl::flat_hash_map<int64_t, Part> parts_;
  // The record whose `end` has not come yet, and the number of its part.
  std::optional<peer::LogFrame::Begin> begin_;
  int64_t part_ = 0;
  peer::Verdict verdict_;
};

}  // namespace

absl::StatusOr<peer::Verdict> SurveyLog(const LogPlace& place, const LogRanges& ranges,
                                        const TellProgress& tell) {
  peer::Verdict verdict;
  for (const peer::LogRange& range : ranges) {
    PARAMD_ASSIGN_OR_RETURN(verdict, LogWalk(place, range, nullptr, tell).Run());
    if (verdict.reach() < range.through()) break;
  }
  return verdict;
}

absl::Status ReadLog(const LogPlace& place, const peer::LogRange& range, const VisitRecord& visit,
                     const TellProgress& tell) {
  PARAMD_ASSIGN_OR_RETURN(const peer::Verdict verdict, LogWalk(place, range, visit, tell).Run());
  if (verdict.reach() >= range.through()) return absl::OkStatus();
  return absl::DataLossError(verdict.log_end());
}

}  // namespace paramd::server
