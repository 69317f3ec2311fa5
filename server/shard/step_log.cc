#include "server/shard/step_log.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "server/checkpoint/data_folder.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxHeldBytes = kChunkBytes / 2;

// A replay should take no longer than this, or than two loads of a checkpoint. A checkpoint begins
// at half of that, since the log grows on while it is written.
constexpr absl::Duration kLongestReplay = absl::Seconds(10);
// Loading is no faster than this, which errs towards more checkpoints.
constexpr double kLoadBytesPerSecond = 1e9;
// A replay reads each byte twice and checks it, and parses and checks each record.
constexpr double kCheckBytesPerSecond = 1e9;
constexpr absl::Duration kReplayTimePerRecord = absl::Microseconds(50);

// Steps that are quick to replay must not fill the disk either.
constexpr int64_t kLongSegmentBytes = int64_t{2} << 30;
constexpr int64_t kLongSegmentModels = 4;
constexpr int64_t kSegmentsPerDisk = 16;
// The log and the checkpoint to fall back on are kept while the disk has room for so many more.
constexpr int64_t kFallbacksPerDisk = 3;
constexpr int64_t kShortSegmentBytes = int64_t{1} << 20;
constexpr absl::Duration kMeasureInterval = absl::Milliseconds(100);

std::string FieldPrefix(int field, size_t length) {
  using google::protobuf::io::CodedOutputStream;
  constexpr int kLengthDelimited = 2;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end = CodedOutputStream::WriteTagToArray(field << 3 | kLengthDelimited, bytes.data());
  return {bytes.data(), CodedOutputStream::WriteVarint64ToArray(length, end)};
}

// A LogFrame with a chunk, as runs of bytes. The pieces' data stay where they are.
class ChunkEncoder {
 public:
  template <class Piece>
  void Add(int field, const Piece& without_data, ScatteredBytes data) {
    const std::string fields =
        without_data.SerializeAsString() + FieldPrefix(Piece::kDataFieldNumber, data.size());
    runs_.push_back(owned_.emplace_back(FieldPrefix(field, fields.size() + data.size()) + fields));
    bytes_ += runs_.back().size() + data.size();
    data.Read(data.size(), [&](std::string_view run) { runs_.push_back(run); });
  }

  size_t bytes() const { return bytes_; }
  std::vector<std::string_view> Finish() {
    runs_[0] = owned_.emplace_back(FieldPrefix(peer::LogFrame::kChunkFieldNumber, bytes_));
    return std::move(runs_);
  }

 private:
  std::deque<std::string> owned_;
  std::vector<std::string_view> runs_{1};
  size_t bytes_ = 0;
};

// What staging the part again needs of its header.
std::string EncodeHeader(const v1::WriteHeader& header) {
  peer::LogFrame frame;
  v1::WriteHeader& kept = *frame.mutable_header();
  *kept.mutable_tensors() = header.tensors();
  *kept.mutable_row_counts() = header.row_counts();
  if (header.has_assign()) *kept.mutable_assign() = header.assign();
  // The record has what came of them.
  if (kept.assign().has_load_state())
    kept.mutable_assign()->mutable_load_state()->clear_schedules();
  const v1::PushOptions& push = header.push();
  if (push.has_weight()) kept.mutable_push()->set_weight(push.weight());
  if (push.has_loss_scale()) kept.mutable_push()->set_loss_scale(push.loss_scale());
  return frame.SerializeAsString();
}

std::string EncodeEnd(const std::vector<peer::Sums>& totals) {
  peer::LogFrame frame;
  frame.mutable_end()->mutable_totals()->Add(totals.begin(), totals.end());
  return frame.SerializeAsString();
}

bool MayExchangeSums(const Model& model) {
  const auto has_norms = [](const GroupConfig& group) {
    const auto& optimizer = group.optimizer.optimizer;
    return optimizer != nullptr && (optimizer->traits().clipping.needs_norm() ||
                                    optimizer->traits().norm_scope != kernels::NormScope::kNone);
  };
  return std::any_of(model.config.groups.begin(), model.config.groups.end(), has_norms);
}

}  // namespace

StepLog::Part::Part(std::shared_ptr<StepLog> log, const v1::WriteHeader& header,
                    int64_t declared_bytes)
    : log_(std::move(log)),
      number_(++log_->last_part_),
      held_{EncodeHeader(header)},
      is_large_(declared_bytes > static_cast<int64_t>(kChunkBytes)) {}

StepLog::Part::~Part() {
  if (!is_streaming_) return;
  log_->writer_.Release(number_);
  // It may have been refused, and so may all that follow it.
  log_->CheckLength(absl::ZeroDuration());
}

std::vector<LogWriter::Frame> StepLog::Part::HeldFrames() const {
  std::vector<LogWriter::Frame> frames;
  frames.reserve(held_.size() + 2);
  for (const std::string& bytes : held_) {
    frames.push_back(
        {frames.empty() ? FramePrefix::kMessage : FramePrefix::kChunk, number_, {bytes}});
  }
  return frames;
}

Task<absl::Status> StepLog::Part::Add(const google::protobuf::RepeatedPtrField<v1::Tensor>& dense,
                                      const google::protobuf::RepeatedPtrField<v1::Rows>& sparse,
                                      const MessageReader& message, const Call& call) {
  ChunkEncoder chunk;
  for (v1::Tensor kept; const v1::Tensor& piece : dense) {
    kept.set_name(piece.name());
    kept.set_offset(piece.offset());
    kept.set_type(piece.type());
    const ScatteredBytes data = message.DataOf(piece);
    if (!data.empty()) chunk.Add(v1::Chunk::kDenseFieldNumber, kept, data);
  }
  for (v1::Rows kept; const v1::Rows& piece : sparse) {
    kept.set_table(piece.table());
    kept.set_ids(piece.ids());
    kept.set_updates(piece.updates());
    kept.set_idle(piece.idle());
    kept.set_type(piece.type());
    if (!piece.ids().empty()) chunk.Add(v1::Chunk::kSparseFieldNumber, kept, message.DataOf(piece));
  }
  if (chunk.bytes() == 0) co_return absl::OkStatus();
  PARAMD_CO_RETURN_IF_ERROR(
      co_await log_->writer_.AwaitRoom(static_cast<int64_t>(chunk.bytes()), call));
  ++chunks_;
  held_bytes_ += chunk.bytes();
  if (held_bytes_ <= kMaxHeldBytes && !is_large_) {
    std::string& bytes = held_.emplace_back();
    for (const std::string_view run : chunk.Finish()) bytes += run;
    co_return absl::OkStatus();
  }
  if (!std::exchange(is_streaming_, true)) log_->writer_.Pin(number_);
  std::vector<LogWriter::Frame> frames = HeldFrames();
  frames.push_back({FramePrefix::kChunk, number_, chunk.Finish()});
  log_->writer_.Append(frames);
  held_.clear();
  co_return absl::OkStatus();
}

StepLog::StepLog(const LogPlace& place, int64_t position, absl::Duration replay_time,
                 const Model& model, const ShardResources& resources, LogBuffers& buffers,
                 LogWriter::Report report)
    : resources_(resources),
      work_(replay_time),
      model_bytes_(model.TotalBytes()),
      writer_(
          place, position, resources.executor, buffers,
          [folder = resources.folder, place] { return folder->Make(place.folder); },
          [this, report = std::move(report)](absl::StatusOr<peer::Notice::Durable> durable) {
            if (durable.ok()) AddCheckpointAdvice(*durable);
            report(durable);
          }) {
  Measure(model);
}

bool StepLog::BeginSegment(int64_t position, const Model& model) {
  Measure(model);
  const bool is_worth_trimming = IsWorthTrimming();
  writer_.BeginSegment(position);
  work_ = absl::ZeroDuration();
  work_seconds_ = 0;
  is_long_ = false;
  return is_worth_trimming;
}

void StepLog::Begin(const peer::Record& record, const Part* part, const Model& model) {
  if (record.commit().action() == peer::Commit::ACTION_UNSPECIFIED) part = nullptr;
  peer::LogFrame frame;
  *frame.mutable_begin()->mutable_record() = record;
  std::vector<LogWriter::Frame> frames;
  if (part != nullptr) {
    frames = part->HeldFrames();
    frame.mutable_begin()->set_chunks(part->chunks_);
    work_ += part->work_;
  }
  const std::string begin = frame.SerializeAsString();
  frames.push_back({FramePrefix::kMessage, part != nullptr ? part->number_ : 0, {begin}});
  awaits_totals_ =
      resources_.partition_count > 1 && record.commit().has_step() && MayExchangeSums(model);
  if (awaits_totals_) return writer_.Append(frames);
  const std::string end = EncodeEnd({});
  frames.push_back({FramePrefix::kMessage, 0, {end}});
  writer_.Append(frames, record.position());
}

void StepLog::End(int64_t position, const std::vector<peer::Sums>& totals, absl::Duration work,
                  const Model& model) {
  if (awaits_totals_) {
    const std::string end = EncodeEnd(totals);
    const LogWriter::Frame frame{FramePrefix::kMessage, 0, {end}};
    writer_.Append({&frame, 1}, position);
  }
  work_ += work + kReplayTimePerRecord;
  work_seconds_ = absl::ToDoubleSeconds(work_);
  if (resources_.executor.Now() > measured_at_ + kMeasureInterval) Measure(model);
  CheckLength(work_);
}

void StepLog::Measure(const Model& model) {
  measured_at_ = resources_.executor.Now();
  model_bytes_ = model.TotalBytes();
  // The other shards may write theirs to the same disk.
  writer_.SetCheckpointBytes(model_bytes_ * resources_.partition_count);
}

void StepLog::CheckLength(absl::Duration work) {
  if (is_long_) return;
  const LogWriter::Usage usage = writer_.usage();
  const int64_t model_bytes = model_bytes_;
  const absl::Duration replay =
      work + usage.write_time +
      absl::Seconds(static_cast<double>(usage.bytes) / kCheckBytesPerSecond);
  const absl::Duration load = absl::Seconds(static_cast<double>(model_bytes) / kLoadBytesPerSecond);
  // By what is free now, so that logs that share a disk all grow less as it fills.
  const int64_t most_bytes =
      std::min(std::max(kLongSegmentBytes, kLongSegmentModels * model_bytes),
               std::max({usage.free_bytes / kSegmentsPerDisk, model_bytes, kShortSegmentBytes}));
  if (replay <= std::max(kLongestReplay / 2, load) && usage.bytes <= most_bytes) return;
  is_long_ = true;
  writer_.RequestReport();
}

bool StepLog::IsWorthTrimming() const {
  const LogWriter::Usage usage = writer_.usage();
  return usage.earlier_bytes + usage.bytes > 2 * model_bytes_ + kShortSegmentBytes;
}

void StepLog::AddCheckpointAdvice(peer::Notice::Durable& durable) const {
  const LogWriter::Usage usage = writer_.usage();
  const int64_t model_bytes = model_bytes_;
  const int64_t log_bytes = usage.earlier_bytes + usage.bytes;
  durable.set_wants_checkpoint(is_long_ || (usage.is_idle && IsWorthTrimming()));
  durable.set_is_short_of_room(usage.free_bytes < kFallbacksPerDisk * (model_bytes + log_bytes));
}

}  // namespace paramd::server
