#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "common/wire/wire_message.h"
#include "grpcpp/support/byte_buffer.h"

// Joins wire_message.h to gRPC, without a copy in either direction.
namespace paramd {

// Leaves the writer empty. It must own all its buffers, since gRPC may hold one after its call.
inline grpc::ByteBuffer ToByteBuffer(MessageWriter& writer) {
  std::vector<grpc::Slice> slices;
  for (MessageWriter::Buffer& buffer : writer.Release()) {
    slices.emplace_back(buffer.owned.release(), buffer.size,
                        [](void* data) { delete[] static_cast<char*>(data); });
  }
  return {slices.data(), slices.size()};
}

// Leaves the buffer empty.
inline bool ParseInPlace(grpc::ByteBuffer& buffer, MessageReader& reader,
                         google::protobuf::Message& message) {
  const auto slices = std::make_shared<std::vector<grpc::Slice>>();
  if (!buffer.Dump(slices.get()).ok()) return false;
  buffer.Clear();
  std::vector<std::string_view> runs;
  runs.reserve(slices->size());
  for (const grpc::Slice& slice : *slices) {
    runs.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return reader.Parse(std::move(runs), slices, message);
}

}  // namespace paramd
