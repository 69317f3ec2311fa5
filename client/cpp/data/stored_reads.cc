#include "client/cpp/data/stored_reads.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/data/buffer_words.h"
#include "client/cpp/data/routing.h"
#include "client/cpp/data/weight_sink.h"
#include "common/base/limits.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

// Fills the rows of some of an array's ids.
absl::Status LookUpBatch(const StoredJob& job, const RowsOut& array, size_t first, size_t count,
                         ReadOptions options) {
  const size_t dim = array.values.size() / array.ids.size();
  v1::ReadCheckpointRequest request;
  request.set_average(options.average);
  v1::Rows& lookup = *request.add_lookups();
  lookup.set_table(array.table);
  lookup.set_ids(&array.ids[first], count * sizeof(int64_t));
  absl::flat_hash_map<int64_t, std::vector<size_t>> places;
  for (size_t i = first; i < first + count; ++i) places[array.ids[i]].push_back(i);

  const auto take = [&](const v1::Chunk& chunk) {
    for (const v1::Rows& rows : chunk.sparse()) {
      const size_t received =
          std::min(rows.ids().size() / sizeof(int64_t), rows.data().size() / (dim * sizeof(float)));
      for (size_t row = 0; row < received; ++row) {
        const auto wanted = places.extract(IdAt(rows.ids(), static_cast<int64_t>(row)));
        if (wanted.empty()) continue;
        for (const size_t place : wanted.mapped()) {
          std::memcpy(&array.values[place * dim], &rows.data()[row * dim * sizeof(float)],
                      dim * sizeof(float));
        }
      }
    }
    return absl::OkStatus();
  };
  PARAMD_RETURN_IF_ERROR(
      job.cluster->Retry(job.cluster->Deadline(), [&] { return job.Read(request, take); }));
  return places.empty() ? absl::OkStatus() : absl::InternalError("the shards left some rows out");
}

}  // namespace

absl::Status Pull(const StoredJob& job, const std::vector<DenseOut>& out, ReadOptions options) {
  const std::vector<DenseIn> none;
  PARAMD_ASSIGN_OR_RETURN(const auto words, BufferWords::Of(job.layout, none, out));
  PARAMD_ASSIGN_OR_RETURN(
      WeightSink sink, WeightSink::Open(job.layout, words.out(), options, ElementType::kFloat32));
  v1::ReadCheckpointRequest request;
  *request.mutable_tensors() = sink.Selection(0).names();
  request.set_average(options.average);
  PARAMD_RETURN_IF_ERROR(job.cluster->Retry(job.cluster->Deadline(), [&] {
    sink.Restart();
    return job.Read(request, [&](const v1::Chunk& chunk) { return sink.Take(chunk); });
  }));
  PARAMD_RETURN_IF_ERROR(sink.CheckComplete());
  return words.Deliver();
}

absl::Status Lookup(const StoredJob& job, const std::vector<RowsOut>& out, ReadOptions options) {
  constexpr size_t kIdsPerRequest = kMaxRequestBytes / 2 / sizeof(int64_t);
  for (const RowsOut& array : out) {
    PARAMD_RETURN_IF_ERROR(RouteRows(job.layout, array).status());
    for (size_t first = 0; first < array.ids.size(); first += kIdsPerRequest) {
      PARAMD_RETURN_IF_ERROR(LookUpBatch(
          job, array, first, std::min(kIdsPerRequest, array.ids.size() - first), options));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd::client
