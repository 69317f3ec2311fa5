#pragma once

#include "common/channel/byte_buffers.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/proto_buffer_reader.h"

namespace paramd::server {

// With a `reader` the weights stay in the buffer's slices, and it holds them.
inline bool ParseMessage(grpc::ByteBuffer& buffer, MessageReader* reader,
                         google::protobuf::Message& message) {
  if (reader != nullptr) return ParseInPlace(buffer, *reader, message);
  grpc::ProtoBufferReader bytes(&buffer);
  return bytes.status().ok() && message.ParseFromZeroCopyStream(&bytes);
}

}  // namespace paramd::server
