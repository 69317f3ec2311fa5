#include "common/channel/frame_connection.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/status.h"

namespace paramd {
namespace {

// Up to here, copying bytes costs less than sending them apart or through a slot.
constexpr size_t kCopiedBytes = 4096;
// For several small frames, and small enough for malloc's quickest path.
constexpr size_t kSmallBufferBytes = 1000;
constexpr size_t kMaxSkippedBytes = 2 * kMaxRequestBytes;
constexpr size_t kMaxRunsPerSend = 64;

absl::Status BrokenFrame() { return absl::UnavailableError("the other end sent a broken frame"); }

}  // namespace

bool Frame::Parse(google::protobuf::Message& message, MessageReader* reader) const {
  if (bytes == nullptr) return false;
  const std::string_view run(bytes.get(), size);
  if (reader != nullptr) return reader->Parse({run}, bytes, message, is_shared);
  // The stock parser may count on bytes to stay as they are.
  if (is_shared) return message.ParseFromString(std::string(run));
  return message.ParseFromArray(run.data(), static_cast<int>(size));
}

void FrameConnection::SetSharedMemory(std::optional<SharedMemory> memory,
                                      SharedMemory::Direction outgoing) {
  memory_ = std::move(memory);
  outgoing_ = outgoing;
}

void FrameConnection::FreeAllSlots() {
  next_slot_ = slots_in_use_ = 0;
  owes_release_ = false;
}

MessageWriter FrameConnection::NewMessage() {
  if (memory_ && has_free_slot()) return MessageWriter::Into(memory_->Slot(outgoing_, next_slot_));
  return MessageWriter::Borrowing();
}

void FrameConnection::QueueCopy(std::string_view bytes) {
  if (unsent_.empty() || unsent_.back().size + bytes.size() > unsent_.back().capacity) {
    unsent_.push_back(MessageWriter::Buffer::Allocate(std::max(bytes.size(), kSmallBufferBytes)));
  }
  std::ranges::copy(bytes, unsent_.back().Append(bytes.size()));
}

void FrameConnection::QueueHeader(const Header& header) {
  QueueCopy({reinterpret_cast<const char*>(&header), sizeof(header)});
}

void FrameConnection::Queue(FrameKind kind, MessageWriter& message, bool is_last) {
  Header header{.kind = kind,
                .is_last = static_cast<uint8_t>(is_last),
                .size = static_cast<uint32_t>(message.size())};
  if (const std::optional<size_t> offset = message.offset_in_room();
      offset && message.size() > kCopiedBytes) {
    header.is_shared = 1;
    header.slot = std::exchange(next_slot_, (next_slot_ + 1) % SharedMemory::kSlots);
    header.offset = *offset;
    ++slots_in_use_;
    ++releases_allowed_;
    message.Release();
    return QueueHeader(header);
  }
  QueueHeader(header);
  for (MessageWriter::Buffer& buffer : message.Release()) {
    if (buffer.size <= kCopiedBytes) {
      QueueCopy({buffer.data, buffer.size});
    } else {
      unsent_.emplace_back(std::move(buffer)).capacity = 0;
    }
  }
}

void FrameConnection::Queue(FrameKind kind, const google::protobuf::MessageLite& message) {
  MessageWriter writer;
  writer.AddFields(message);
  Queue(kind, writer);
}

void FrameConnection::Queue(FrameKind kind) { QueueHeader({.kind = kind}); }

absl::StatusOr<bool> FrameConnection::Flush() {
  while (!unsent_.empty()) {
    std::array<iovec, kMaxRunsPerSend> runs;
    const size_t count = std::min(unsent_.size(), runs.size());
    for (size_t i = 0, skipped = sent_bytes_; i < count; ++i, skipped = 0) {
      runs[i] = {unsent_[i].data + skipped, unsent_[i].size - skipped};
    }
    PARAMD_ASSIGN_OR_RETURN(const size_t sent, socket_.Send({runs.data(), count}));
    if (sent == 0) return false;
    sent_bytes_ += sent;
    for (; !unsent_.empty() && sent_bytes_ >= unsent_.front().size; unsent_.pop_front()) {
      sent_bytes_ -= unsent_.front().size;
    }
  }
  return socket_.Flush();
}

absl::StatusOr<bool> FrameConnection::ReadAhead() {
  std::memmove(ahead_.data(), ahead_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  PARAMD_ASSIGN_OR_RETURN(const size_t got, socket_.Receive(std::span(ahead_).subspan(end_)));
  end_ += got;
  return got > 0;
}

absl::StatusOr<bool> FrameConnection::ReadBody() {
  while (missing_ > 0) {
    size_t got = std::min(missing_, end_ - begin_);
    if (got > 0) {
      if (body_ != nullptr) std::memcpy(body_, &ahead_[begin_], got);
      begin_ += got;
    } else if (body_ != nullptr) {
      PARAMD_ASSIGN_OR_RETURN(got, socket_.Receive({body_, missing_}));
      if (got == 0) return false;
    } else {
      PARAMD_ASSIGN_OR_RETURN(const bool has_more, ReadAhead());
      if (!has_more) return false;
    }
    if (body_ != nullptr) body_ += got;
    missing_ -= got;
  }
  return true;
}

absl::Status FrameConnection::BeginFrame(const Header& header, Admit admit) {
  Frame frame{header.kind, header.is_last != 0, header.size};
  if (header.is_shared != 0) {
    if (!memory_ || header.kind != FrameKind::kMessage || header.slot >= SharedMemory::kSlots ||
        size_t{header.offset} + header.size > SharedMemory::kSlotBytes) {
      return BrokenFrame();
    }
    const auto from = outgoing_ == SharedMemory::Direction::kToShard
                          ? SharedMemory::Direction::kToClient
                          : SharedMemory::Direction::kToShard;
    const bool is_read = admit(header.size);
    if (is_read)
      frame.bytes = {std::shared_ptr<void>(),
                     memory_->Slot(from, header.slot).data() + header.offset};
    frame.is_shared = true;
    // A skipped frame gets no release, which the client would count towards its next call.
    owes_release_ = is_read && !frame.is_last;
  } else if (header.kind != FrameKind::kMessage && header.size > kMaxControlFrameBytes) {
    return BrokenFrame();
  } else {
    body_ = nullptr;
    if (header.kind != FrameKind::kMessage || admit(header.size)) {
      frame.bytes.reset(body_ = new char[header.size]);
    }
    if (body_ == nullptr && header.size > kMaxSkippedBytes) return BrokenFrame();
    missing_ = header.size;
  }
  incoming_ = std::move(frame);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Frame>> FrameConnection::Receive(Admit admit) {
  if (std::exchange(owes_release_, false)) {
    Queue(FrameKind::kRelease);
    // What the other end sent before it left must still be read, so this leaves errors to that.
    Flush().IgnoreError();
  }
  while (true) {
    if (!incoming_ || incoming_->bytes != nullptr) {
      PARAMD_ASSIGN_OR_RETURN(const bool is_whole, ReadBody());
      if (!is_whole) return std::nullopt;
    }
    if (incoming_) return std::exchange(incoming_, std::nullopt);

    while (end_ - begin_ < sizeof(Header)) {
      PARAMD_ASSIGN_OR_RETURN(const bool has_more, ReadAhead());
      if (!has_more) return std::nullopt;
    }
    Header header;
    std::memcpy(&header, &ahead_[std::exchange(begin_, begin_ + sizeof(Header))], sizeof(Header));
    if (header.kind != FrameKind::kRelease) {
      PARAMD_RETURN_IF_ERROR(BeginFrame(header, admit));
      continue;
    }
    // Or a stream of them could keep the thread here.
    if (releases_allowed_-- == 0) return BrokenFrame();
    slots_in_use_ -= std::min<size_t>(slots_in_use_, 1);
  }
}

}  // namespace paramd
