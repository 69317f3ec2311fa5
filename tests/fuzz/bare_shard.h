#pragma once

#include "absl/time/clock.h"
#include "common/base/limits.h"
#include "server/shard/reads.h"
#include "server/storage/row_budget.h"
#include "tests/fuzz/target.h"
#include "tests/support/manual_executor.h"

namespace paramd::fuzz {

// What jobs need of a shard. By its end they must have given all memory back. Not thread-safe.
struct BareShard {
  BareShard(int shard, int shard_count, const server::DataFolder* folder)
      : resources{shard,  shard_count, executor, backend, threads,
                  memory, row_budget,  staging,  folder} {}
  ~BareShard() { Require(memory.used_bytes() == 0, "all memory is given back"); }

  // Runs the task to its end.
  template <class Value>
  Value Await(server::Task<Value> task) {
    const absl::Time latest = absl::Now() + absl::Seconds(20);
    const server::Started<Value> started(std::move(task));
    executor.Run();
    Require(started.done() && absl::Now() < latest, "nothing hangs");
    return std::move(started.result());
  }

  server::ManualExecutor executor;
  const kernels::Backend& backend = *kernels::CpuBackends().front();
  kernels::ThreadPool threads{1};
  server::MemoryPool memory{backend, int64_t{16} << 20};
  server::RowBudget row_budget{memory, nullptr};
  server::StagingGate staging{memory};
  const server::ShardResources resources;
};

// Reads every weight as a client could, and calls take(bytes of float32) for each piece.
template <class Take>
absl::Status ReadWeights(BareShard& shard, const std::shared_ptr<const server::Model>& model,
                         const Take& take) {
  PARAMD_ASSIGN_OR_RETURN(auto reader, server::WeightReader::Open({}, model));
  for (server::TensorList pieces; !reader.done();) {
    reader.Read(kChunkBytes, pieces);
    for (const v1::Tensor& piece : pieces) take(piece.data());
  }
  const server::ShardJob::View view{model};
  const server::SendRows send =
      [&](const v1::ScanRowsResponse& response) -> server::Task<absl::Status> {
    take(response.weights().sparse(0).data());
    co_return absl::OkStatus();
  };
  for (const v1::TableSpec& table : model->layout.spec().tables()) {
    v1::ScanRowsRequest request;
    request.set_table(table.name());
    PARAMD_RETURN_IF_ERROR(shard.Await(server::ScanRows(request, view, shard.executor, send)));
  }
  return absl::OkStatus();
}

}  // namespace paramd::fuzz
