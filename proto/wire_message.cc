#include "proto/wire_message.h"

#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "google/protobuf/descriptor.h"

namespace paramd {
namespace {

using google::protobuf::Descriptor;

enum WireKind { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// Small pieces share buffers of this size. Below it, a message costs less to copy than to walk.
constexpr size_t kSmallBytes = 4096;

void PutVarint(uint64_t value, std::string& to) {
  for (; value >= 0x80; value >>= 7) to.push_back(static_cast<char>(value | 0x80));
  to.push_back(static_cast<char>(value));
}

std::string FieldStart(uint64_t field, size_t length) {
  std::string start;
  PutVarint(field << 3 | kDelimited, start);
  PutVarint(length, start);
  return start;
}

// Also copies its bytes to `to`.
std::optional<uint64_t> TakeVarint(ScatteredBytes& from, size_t most_bytes, std::string& to) {
  uint64_t value = 0;
  for (size_t i = 0; i < most_bytes && !from.empty(); ++i) {
    uint8_t byte = 0;
    from.CopyTo(&byte, 1);
    to.push_back(static_cast<char>(byte));
    value |= uint64_t{byte & 0x7FU} << (7 * i);
    if (byte < 0x80) return value;
  }
  return std::nullopt;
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

}  // namespace

char* MessageWriter::Append(size_t bytes) {
  if (buffers_.empty() || buffers_.back().size + bytes > buffers_.back().capacity) {
    const size_t capacity = std::max(bytes, kSmallBytes);
    // Not make_unique, which would fill it with zeros.
    buffers_.push_back({std::unique_ptr<char[]>(new char[capacity]), 0, capacity});
  }
  size_ += bytes;
  Buffer& buffer = buffers_.back();
  return buffer.data.get() + std::exchange(buffer.size, buffer.size + bytes);
}

char* MessageWriter::AddPiece(int field, const google::protobuf::MessageLite& piece, int data_field,
                              size_t data_bytes) {
  const size_t piece_bytes = piece.ByteSizeLong();
  const std::string data_start = FieldStart(data_field, data_bytes);
  const size_t length = piece_bytes + data_start.size() + data_bytes;
  const std::string start = FieldStart(field, length);
  char* to = std::copy(start.begin(), start.end(), Append(start.size() + length));
  piece.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(to));
  return std::copy(data_start.begin(), data_start.end(), to + piece_bytes);
}

void MessageWriter::Enclose(int field) {
  const std::string start = FieldStart(field, size_);
  Buffer first{std::make_unique<char[]>(start.size()), start.size(), start.size()};
  std::copy(start.begin(), start.end(), first.data.get());
  buffers_.insert(buffers_.begin(), std::move(first));
  size_ += start.size();
}

void MessageWriter::AddFields(const google::protobuf::MessageLite& message) {
  if (const size_t bytes = message.ByteSizeLong(); bytes > 0) {
    message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(Append(bytes)));
  }
}

std::vector<MessageWriter::Buffer> MessageWriter::Release() {
  size_ = 0;
  return std::exchange(buffers_, {});
}

bool MessageReader::Parse(std::vector<std::string_view> runs, std::shared_ptr<const void> owner,
                          google::protobuf::Message& message) {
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

bool MessageReader::Strip(ScatteredBytes fields, const Descriptor& type, std::string& to) {
  // Longer tags and lengths are for the stock parser to judge.
  constexpr size_t kUsualBytes = 4;
  while (!fields.empty()) {
    const std::optional<uint64_t> tag = TakeVarint(fields, kUsualBytes, to);
    if (!tag) return false;
    const uint64_t kind = *tag & 7;
    if (kind == kVarint) {
      if (!TakeVarint(fields, 10, to)) return false;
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
