#include "common/wire/wire_message.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"

namespace paramd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

enum WireKind { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// Small pieces share buffers of this size. Below it, a message costs less to copy than to walk.
constexpr size_t kSmallBytes = 4096;
// Enough for most messages without weights, and small enough for malloc's quickest path.
constexpr size_t kFirstBytes = 1000;
constexpr size_t kMaxVarintBytes = 10;
// At the start of a room, for the tag and length that Enclose adds.
constexpr size_t kHeadroomBytes = 2 * kMaxVarintBytes;
// Fewer cost less to copy than to send on their own.
constexpr size_t kMinBorrowedBytes = size_t{32} << 10;

void PutVarint(uint64_t value, std::string& to) {
  std::array<uint8_t, kMaxVarintBytes> bytes{};
  const uint8_t* end = CodedOutputStream::WriteVarint64ToArray(value, bytes.data());
  to.append(reinterpret_cast<const char*>(bytes.data()), end - bytes.data());
}

std::string FieldStart(uint64_t field, size_t length) {
  std::string start;
  PutVarint(field << 3 | kDelimited, start);
  PutVarint(length, start);
  return start;
}

// Also copies its bytes to `to`.
std::optional<uint64_t> TakeVarint(ScatteredBytes& from, size_t most_bytes, std::string& to) {
  // It may straddle two buffers.
  std::array<uint8_t, kMaxVarintBytes> bytes{};
  const size_t size = std::min(most_bytes, from.size());
  ScatteredBytes(from).CopyTo(bytes.data(), size);
  CodedInputStream input(bytes.data(), static_cast<int>(size));
  uint64_t value = 0;
  if (!input.ReadVarint64(&value)) return std::nullopt;
  // From the copy, since shared bytes may be others by now.
  to.append(reinterpret_cast<const char*>(bytes.data()), input.CurrentPosition());
  from.Take(input.CurrentPosition());
  return value;
}

void AppendTo(std::string& to, ScatteredBytes bytes) {
  bytes.Read(bytes.size(), [&](std::string_view run) { to.append(run); });
}

bool IsData(const Descriptor& type, uint64_t field) {
  return (&type == v1::Tensor::descriptor() && field == v1::Tensor::kDataFieldNumber) ||
         (&type == v1::Rows::descriptor() && field == v1::Rows::kDataFieldNumber);
}

// Null unless the field is a Chunk, Tensor or Rows.
const Descriptor* HolderOfData(const Descriptor& type, uint64_t field) {
  const auto* found = type.FindFieldByNumber(static_cast<int>(field));
  const Descriptor* inner = found != nullptr ? found->message_type() : nullptr;
  return inner != nullptr && inner->file() == v1::Chunk::descriptor()->file() ? inner : nullptr;
}

// After ByteSizeLong. Returns the end.
char* Serialize(const google::protobuf::MessageLite& message, char* to) {
  return reinterpret_cast<char*>(
      message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(to)));
}

}  // namespace

MessageWriter::Buffer MessageWriter::Buffer::Allocate(size_t capacity) {
  // Not make_unique, which would fill it with zeros.
  Buffer buffer{.owned = std::unique_ptr<char[]>(new char[capacity]), .capacity = capacity};
  buffer.data = buffer.owned.get();
  return buffer;
}

MessageWriter MessageWriter::Borrowing() {
  MessageWriter writer;
  writer.borrows_ = true;
  return writer;
}

MessageWriter MessageWriter::Into(std::span<char> room) {
  MessageWriter writer;
  writer.room_ = room.data();
  writer.buffers_.push_back(
      {.data = room.data() + kHeadroomBytes, .capacity = room.size() - kHeadroomBytes});
  return writer;
}

char* MessageWriter::Append(size_t bytes) {
  if (buffers_.empty() || buffers_.back().size + bytes > buffers_.back().capacity) {
    buffers_.push_back(
        Buffer::Allocate(std::max(bytes, size_ < kFirstBytes ? kFirstBytes : kSmallBytes)));
  }
  size_ += bytes;
  return buffers_.back().Append(bytes);
}

char* MessageWriter::AddPiece(int field, const google::protobuf::MessageLite& piece, int data_field,
                              size_t data_bytes, size_t filled_bytes) {
  const size_t piece_bytes = piece.ByteSizeLong();
  const std::string data_start = FieldStart(data_field, data_bytes);
  const size_t before_data = piece_bytes + data_start.size();
  const std::string start = FieldStart(field, before_data + data_bytes);
  char* to =
      std::copy(start.begin(), start.end(), Append(start.size() + before_data + filled_bytes));
  return std::copy(data_start.begin(), data_start.end(), Serialize(piece, to));
}

void MessageWriter::AddElements(int field, const google::protobuf::MessageLite& piece,
                                int data_field, std::span<const float> elements, ElementType type) {
  const size_t bytes = elements.size() * ElementBytes(type);
  if (!borrows_ || type != ElementType::kFloat32 || bytes < kMinBorrowedBytes) {
    return EncodeElements(elements, type, AddPiece(field, piece, data_field, bytes, bytes));
  }
  AddPiece(field, piece, data_field, bytes, 0);
  // Without a capacity, nothing is written to it.
  buffers_.push_back(
      {.data = const_cast<char*>(reinterpret_cast<const char*>(elements.data())), .size = bytes});
  size_ += bytes;
}

void MessageWriter::Enclose(int field) {
  const std::string start = FieldStart(field, size_);
  if (room_ == nullptr) {
    buffers_.insert(buffers_.begin(), Buffer::Allocate(start.size()));
  } else {
    buffers_.front().data -= start.size();
    buffers_.front().capacity += start.size();
  }
  buffers_.front().size += start.size();
  std::copy(start.begin(), start.end(), buffers_.front().data);
  size_ += start.size();
}

void MessageWriter::AddField(int field, std::string_view encoded,
                             const google::protobuf::MessageLite& more) {
  const size_t bytes = encoded.size() + more.ByteSizeLong();
  const std::string start = FieldStart(field, bytes);
  char* to = std::copy(start.begin(), start.end(), Append(start.size() + bytes));
  to = std::copy(encoded.begin(), encoded.end(), to);
  Serialize(more, to);
}

std::optional<size_t> MessageWriter::offset_in_room() const {
  if (room_ == nullptr || buffers_.size() > 1) return std::nullopt;
  return buffers_.front().data - room_;
}

void MessageWriter::AddFields(const google::protobuf::MessageLite& message) {
  if (const size_t bytes = message.ByteSizeLong(); bytes > 0) {
    Serialize(message, Append(bytes));
  }
}

std::vector<MessageWriter::Buffer> MessageWriter::Release() {
  size_ = 0;
  room_ = nullptr;
  return std::exchange(buffers_, {});
}

bool MessageReader::Parse(std::vector<std::string_view> runs, std::shared_ptr<const void> owner,
                          google::protobuf::Message& message, bool is_shared) {
  is_shared_ = is_shared;
  owner_ = std::move(owner);
  runs_ = std::move(runs);
  data_.clear();
  const ScatteredBytes whole(runs_);
  std::string fields;
  if (whole.size() < kSmallBytes || !Strip(whole, *message.GetDescriptor(), fields)) {
    data_.clear();
    fields.clear();
    AppendTo(fields, whole);
  }
  return message.ParseFromString(fields);
}

void MessageReader::CopySharedData() {
  if (!std::exchange(is_shared_, false)) return;
  const std::shared_ptr<char[]> copy(new char[ScatteredBytes(runs_).size()]);
  std::vector<std::string_view> copied;
  copied.reserve(data_.size());
  char* next = copy.get();
  for (ScatteredBytes& data : data_) {
    const std::string_view& run = copied.emplace_back(next, data.size());
    data.CopyTo(std::exchange(next, next + run.size()), run.size());
    data = ScatteredBytes(std::span(&run, 1));
  }
  runs_ = std::move(copied);
  owner_ = copy;
}

bool MessageReader::Strip(ScatteredBytes fields, const Descriptor& type, std::string& to) {
  // Longer tags and lengths are for the stock parser to judge.
  constexpr size_t kUsualBytes = 4;
  while (!fields.empty()) {
    const std::optional<uint64_t> tag = TakeVarint(fields, kUsualBytes, to);
    if (!tag) return false;
    const uint64_t kind = *tag & 7;
    if (kind == kVarint) {
      if (!TakeVarint(fields, kMaxVarintBytes, to)) return false;
      continue;
    }
    std::string unused;
    std::optional<uint64_t> length;
    if (kind == kDelimited) length = TakeVarint(fields, kUsualBytes, unused);
    if (kind == kFixed64 || kind == kFixed32) length = kind == kFixed64 ? 8 : 4;
    if (!length || *length > fields.size()) return false;
    const ScatteredBytes value = fields.Take(*length);

    const uint64_t field = *tag >> 3;
    std::string replaced;
    if (kind == kDelimited && IsData(type, field)) {
      const size_t index = data_.size();
      data_.push_back(value);
      replaced.assign(reinterpret_cast<const char*>(&index), sizeof(index));
    } else if (const Descriptor* inner = kind == kDelimited ? HolderOfData(type, field) : nullptr) {
      if (!Strip(value, *inner, replaced)) return false;
    } else {
      if (kind == kDelimited) PutVarint(*length, to);
      AppendTo(to, value);
      continue;
    }
    PutVarint(replaced.size(), to);
    to += replaced;
  }
  return true;
}

ScatteredBytes MessageReader::Resolve(const std::string& data) const {
  if (data_.empty() || data.empty()) return data;
  size_t index = 0;
  std::memcpy(&index, data.data(), sizeof(index));
  return data_[index];
}

}  // namespace paramd
