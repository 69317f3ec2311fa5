#pragma once

#include <optional>

#include "server/node/replica.h"
#include "server/node/stream.h"
#include "server/shard/reads.h"
#include "server/shard/row_reader.h"

namespace paramd::server {

// What a call sends back: tensors, and then rows.
struct WeightSource {
  bool done() const { return (!tensors || tensors->done()) && (!rows || rows->done()); }

  std::optional<WeightReader> tensors = std::nullopt;
  std::optional<RowReader> rows = std::nullopt;
};

// How the weights go into the answers of one method.
struct WeightMessages {
  // The number of their Chunk.
  int field;
  // The other fields.
  const google::protobuf::Message& first;
  const google::protobuf::Message& rest;
  // Of the last.
  Stream::Flush flush = Stream::Flush::kWithStatus;
};

// Sends all that `source` gives, in at least one message.
Task<absl::Status> SendWeights(Replica& replica, Stream& stream, WeightSource& source,
                               const WeightMessages& messages);

}  // namespace paramd::server
