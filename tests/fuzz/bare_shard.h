#pragma once

#include "proto/limits.h"
#include "server/step/reads.h"
#include "tests/fuzz/target.h"

namespace paramd::fuzz {

// What jobs need of a shard. By its end they must have given all
// memory back.
struct BareShard {
  BareShard(int shard, int shard_count, const server::DataFolder* folder)
      : resources{shard, shard_count, backend, threads, memory, staging, folder} {}
  ~BareShard() { Require(memory.used_bytes() == 0, "all memory is given back"); }

  const kernels::Backend& backend = *kernels::CpuBackends().front();
  kernels::ThreadPool threads{1};
  server::MemoryPool memory{backend, int64_t{16} << 20};
  server::StagingGate staging{memory};
  const server::ShardResources resources;
};

// Reads every weight as a client could, and calls take(bytes of float32) for each piece.
template <class Take>
absl::Status ReadWeights(const std::shared_ptr<const server::Model>& model, const Take& take) {
  PARAMD_ASSIGN_OR_RETURN(auto reader, server::WeightReader::Open({}, model));
  for (server::TensorList pieces; !reader.done();) {
    reader.Read(kChunkBytes, pieces);
    for (const v1::Tensor& piece : pieces) take(piece.data());
  }
  for (const v1::TableSpec& table : model->layout.spec().tables()) {
    v1::ScanRowsRequest request;
    request.set_table(table.name());
    PARAMD_RETURN_IF_ERROR(server::ScanRows(request, {model}, [&](const auto& response) {
      take(response.weights().sparse(0).data());
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

}  // namespace paramd::fuzz
