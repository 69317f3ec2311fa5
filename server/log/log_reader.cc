#include "server/log/log_reader.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/base/status.h"

namespace paramd::server {

// One pass over a range of a log, a frame at a time. It joins each record to the frames of its
// part. Call Start, then Next until it is done.
class LogWalk {
 public:
  enum Purpose { kSurvey, kReplay, kTail };

  LogWalk(const LogPlace& place, const peer::LogRange& range, Purpose purpose)
      : place_(place), range_(range), purpose_(purpose) {}

  absl::Status Start() {
    return range_.after() < range_.through() ? Judge(FindSegments()) : absl::OkStatus();
  }
  bool done() const { return segments_.empty() || is_at_end_ || position_ >= range_.through(); }
  // For a tail, whose log and range have grown.
  absl::Status Extend() {
    if (segments_.empty()) return absl::DataLossError(verdict_.log_end());
    PARAMD_ASSIGN_OR_RETURN(std::vector<Segment> segments, ListOwnSegments());
    for (Segment& segment : segments) {
      if (segment.start > segments_.back().start) segments_.push_back(std::move(segment));
    }
    is_at_end_ = false;
    return reader_ != nullptr ? reader_->UpdateSize() : absl::OkStatus();
  }
  bool is_broken() const { return verdict_.log_is_broken(); }
  const std::string& log_end() const { return verdict_.log_end(); }
  absl::Status Next() {
    frame_bytes_ = 0;
    return Judge(reader_ == nullptr ? OpenSegment() : ReadFrame());
  }
  // In a replay: the record that the last frame has completed, if it has.
  std::optional<LoggedRecord> TakeRecord() { return std::exchange(completed_, std::nullopt); }

  int64_t total_bytes() const { return total_bytes_; }
  int64_t frame_bytes() const { return frame_bytes_; }

  // The reach is at least `range.after()`.
  peer::Verdict Finish() {
    if (reader_ != nullptr) EndSegment();
    verdict_.set_reach(std::max(position_, range_.after()));
    return verdict_;
  }

 private:
  struct Part {
    v1::WriteHeader header;
    std::vector<LoggedChunk> chunks;
  };

  // A disk that cannot read the log ends it, as corruption does.
  absl::Status Judge(const absl::Status& status) {
    if (purpose_ != kSurvey || !absl::IsDataLoss(status)) return status;
    verdict_.set_log_end(std::string(status.message()));
    EndAsBroken();
    return absl::OkStatus();
  }

  void EndAsBroken() {
    verdict_.set_log_is_broken(true);
    reader_.reset();
    segments_.clear();
  }

  absl::StatusOr<std::vector<Segment>> ListOwnSegments() const {
    PARAMD_ASSIGN_OR_RETURN(std::vector<Segment> segments,
                            ListSegments(*place_.files, place_.folder));
    std::erase_if(segments, [&](const Segment& segment) {
      return segment.shard != place_.shard || segment.shard_count != place_.shard_count ||
             EpochOf(segment.start) != EpochOf(range_.after());
    });
    return segments;
  }

  absl::Status FindSegments() {
    FileSystem& files = *place_.files;
    PARAMD_ASSIGN_OR_RETURN(std::vector<Segment> segments, ListOwnSegments());
    const auto first = std::find_if(segments.rbegin(), segments.rend(), [&](const Segment& one) {
      return one.start <= range_.after();
    });
    if (first == segments.rend()) {
      verdict_.set_log_end(absl::StrFormat("%s, or an earlier file of that epoch, is missing",
                                           QuotePath(SegmentPath(place_, range_.after()))));
      EndAsBroken();
      return absl::OkStatus();
    }
    position_ = first_start_ = first->start;
    PARAMD_ASSIGN_OR_RETURN(const FrameReader opening, FrameReader::Open(files, *first));
    from_ = opening.first_needed().value_or(LogOffset{first->start});
    total_bytes_ = -from_.byte;
    for (Segment& segment : segments) {
      if (segment.start < from_.segment) continue;
      total_bytes_ += files.Stat(segment.path).value_or(FileSystem::FileInfo()).bytes;
      segments_.push_back(std::move(segment));
    }
    return absl::OkStatus();
  }

  absl::Status OpenSegment() {
    const Segment& segment = segments_.front();
    if (segment.start > position_) {
      absl::StrAppend(verdict_.mutable_log_end(), ", and the file that follows is ",
                      QuotePath(segment.path.filename()));
      EndAsBroken();
      return absl::OkStatus();
    }
    PARAMD_ASSIGN_OR_RETURN(FrameReader opened, FrameReader::Open(*place_.files, segment));
    reader_ = std::make_shared<FrameReader>(std::move(opened));
    // Its process may have died before syncing it, and the job is about to build on it.
    // A failure says nothing of where the log ends, so the survey must be tried again.
    if (const absl::Status synced = purpose_ == kSurvey ? reader_->file().Sync() : absl::OkStatus();
        !synced.ok()) {
      return absl::UnavailableError(synced.message());
    }
    if (segment.start == from_.segment) reader_->Seek(from_.byte);
    begin_.reset();
    return absl::OkStatus();
  }

  void EndSegment() {
    if (reader_->found_corruption()) verdict_.set_log_is_broken(true);
    verdict_.set_log_end(absl::StrFormat("%s is cut short or corrupt at byte %d",
                                         QuotePath(segments_.front().path), reader_->offset()));
    reader_.reset();
    segments_.pop_front();
  }

  absl::Status ReadFrame() {
    FrameReader::Frame frame;
    PARAMD_ASSIGN_OR_RETURN(const bool is_whole,
                            reader_->Next(/*checks_chunks=*/purpose_ == kSurvey, frame));
    if (is_whole) {
      frame_bytes_ = frame.bytes;
      if (Take(frame)) return absl::OkStatus();
      verdict_.set_log_is_broken(true);
    } else if (purpose_ == kTail && segments_.size() == 1) {
      is_at_end_ = true;
      return absl::OkStatus();
    }
    EndSegment();
    return absl::OkStatus();
  }

  // These three say whether the frame fits those before it.
  bool Take(FrameReader::Frame& frame) {
    if (frame.is_chunk) {
      parts_[frame.part].chunks.push_back({reader_, frame.offset});
    } else if (frame.message.has_header()) {
      parts_[frame.part] = {std::move(*frame.message.mutable_header())};
    } else if (segments_.front().start < first_start_) {
      // An earlier segment is read only for the parts that no record of it has consumed.
      parts_.erase(frame.part);
    } else {
      return frame.message.has_begin() ? Begin(frame) : End(*frame.message.mutable_end());
    }
    return true;
  }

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

  bool End(peer::LogFrame::End& end) {
    if (!begin_) return false;
    const auto part = parts_.extract(part_);
    if (position_++ >= range_.after() && purpose_ != kSurvey) {
      completed_ = {.record = std::move(*begin_->mutable_record()),
                    .totals = std::move(*end.mutable_totals())};
      if (part) {
        completed_->part = std::move(part.mapped().header);
        completed_->chunks = std::move(part.mapped().chunks);
      }
    }
    begin_.reset();
    return true;
  }

  const LogPlace& place_;
  const peer::LogRange& range_;
  const Purpose purpose_;

  // Those that are left. `reader_` is null, or reads the first.
  std::deque<Segment> segments_;
  std::shared_ptr<FrameReader> reader_;
  // The segment in which the range begins, and the oldest frame that it needs.
  int64_t first_start_ = 0;
  LogOffset from_;
  int64_t total_bytes_ = 0;
  int64_t frame_bytes_ = 0;
  bool is_at_end_ = false;

  // Of the last whole record.
  int64_t position_ = 0;
  absl::flat_hash_map<int64_t, Part> parts_;
  // The record whose `end` has not come yet, and the number of its part.
  std::optional<peer::LogFrame::Begin> begin_;
  int64_t part_ = 0;
  std::optional<LoggedRecord> completed_;
  peer::Verdict verdict_;
};

absl::Status LoggedChunk::Read(peer::LogFrame& frame, MessageReader& message) const {
  PARAMD_ASSIGN_OR_RETURN(const std::string_view payload, segment->PayloadAt(offset));
  if (message.Parse({payload}, nullptr, frame)) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("%s has no chunk at byte %d", QuotePath(segment->file().path()), offset));
}

absl::StatusOr<peer::Verdict> SurveyLog(const LogPlace& place, const LogRanges& ranges) {
  peer::Verdict verdict;
  for (const peer::LogRange& range : ranges) {
    LogWalk walk(place, range, LogWalk::kSurvey);
    PARAMD_RETURN_IF_ERROR(walk.Start());
    while (!walk.done()) PARAMD_RETURN_IF_ERROR(walk.Next());
    verdict = walk.Finish();
    if (verdict.reach() < range.through()) break;
  }
  return verdict;
}

Task<absl::StatusOr<peer::Verdict>> SurveyLog(const LogPlace& place, const LogRanges& ranges,
                                              BulkWork& work) {
  peer::Verdict verdict;
  for (const peer::LogRange& range : ranges) {
    LogWalk walk(place, range, LogWalk::kSurvey);
    PARAMD_CO_RETURN_IF_ERROR(walk.Start());
    work.Begin("checking the log", walk.total_bytes());
    while (!walk.done()) {
      PARAMD_CO_RETURN_IF_ERROR(walk.Next());
      PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(walk.frame_bytes()));
    }
    verdict = walk.Finish();
    if (verdict.reach() < range.through()) break;
  }
  co_return verdict;
}

Task<absl::Status> ReadLog(const LogPlace& place, const peer::LogRange& range,
                           const VisitRecord& visit, BulkWork& work) {
  LogWalk walk(place, range, LogWalk::kReplay);
  PARAMD_CO_RETURN_IF_ERROR(walk.Start());
  work.Begin("replaying the log", walk.total_bytes());
  while (!walk.done()) {
    PARAMD_CO_RETURN_IF_ERROR(walk.Next());
    const std::optional<LoggedRecord> logged = walk.TakeRecord();
    if (logged) PARAMD_CO_RETURN_IF_ERROR(co_await visit(*logged));
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(walk.frame_bytes()));
  }
  const peer::Verdict verdict = walk.Finish();
  if (verdict.reach() >= range.through()) co_return absl::OkStatus();
  co_return absl::DataLossError(verdict.log_end());
}

LogTail::LogTail(LogPlace place, int64_t after) : place_(std::move(place)), position_(after) {
  range_.set_after(after);
}

LogTail::~LogTail() = default;

bool LogTail::CanBegin(const LogPlace& place, int64_t after) {
  peer::LogRange range;
  range.set_after(after);
  range.set_through(after + 1);
  LogWalk walk(place, range, LogWalk::kTail);
  return walk.Start().ok() && !walk.is_broken();
}

Task<absl::Status> LogTail::Read(int64_t through, const VisitRecord& visit, BulkWork& work) {
  if (through <= position_) co_return absl::OkStatus();
  range_.set_through(through);
  if (walk_ == nullptr) {
    walk_ = std::make_unique<LogWalk>(place_, range_, LogWalk::kTail);
    PARAMD_CO_RETURN_IF_ERROR(walk_->Start());
  }
  PARAMD_CO_RETURN_IF_ERROR(walk_->Extend());
  while (!walk_->done()) {
    PARAMD_CO_RETURN_IF_ERROR(walk_->Next());
    if (const std::optional<LoggedRecord> logged = walk_->TakeRecord()) {
      PARAMD_CO_RETURN_IF_ERROR(co_await visit(*logged));
      position_ = logged->record.position();
    }
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(walk_->frame_bytes()));
  }
  co_return walk_->is_broken() ? absl::DataLossError(walk_->log_end()) : absl::OkStatus();
}

}  // namespace paramd::server
