#include "server/shard/mutation.h"

#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kPauseAfterDiskError = absl::Milliseconds(200);
constexpr size_t kCandidatesPerBatch = size_t{1} << 16;

}  // namespace

Task<> Mutation::BeginTensor(int tensor) const {
  model.tensors[tensor]->MarkChanged(position);
  for (const std::shared_ptr<Snapshot>& snapshot : snapshots)
    co_await snapshot->PreserveTensor(tensor);
}

Task<> Mutation::BeginRows(int table, std::span<const int64_t> ids) const {
  if (snapshots.empty()) co_return;
  const StripedIds striped(ids);
  for (const std::shared_ptr<Snapshot>& snapshot : snapshots)
    co_await snapshot->PreserveRows(table, striped);
}

Task<absl::Status> Mutation::RetryOnDisk(int table, absl::FunctionRef<absl::Status()> work) const {
  for (bool is_first = true;; is_first = false) {
    const absl::Status status = work();
    if (!absl::IsUnavailable(status) || stopped == nullptr ||
        absl::IsDataLoss(model.tables[table]->disk_fault())) {
      co_return status;
    }
    if (is_first) spdlog::error("a step waits, because {}", std::string(status.message()));
    const Call call = Call(resources.executor).Unless(*stopped).In(Lane::kApply);
    PARAMD_CO_RETURN_IF_ERROR(co_await call.Sleep(kPauseAfterDiskError));
  }
}

Task<absl::Status> Mutation::EndRows(int table) const {
  RowTable& rows = *model.tables[table];
  RowTable::Eviction eviction;
  const auto choose = [&] {
    PARAMD_ASSIGN_OR_RETURN(eviction, rows.NextEviction());
    return absl::OkStatus();
  };
  const auto evict = [&] { return rows.Evict(eviction, position); };
  while (rows.evicts()) {
    PARAMD_CO_RETURN_IF_ERROR(co_await RetryOnDisk(table, choose));
    if (eviction.ids.empty()) break;
    co_await BeginRows(table, eviction.ids);
    PARAMD_CO_RETURN_IF_ERROR(co_await RetryOnDisk(table, evict));
  }
  rows.Trim();
  co_return absl::OkStatus();
}

Task<absl::Status> Mutation::DropAllCandidates(int table) const {
  const std::shared_ptr<TieredRows>& candidates = model.tables[table]->candidates();
  if (candidates == nullptr) co_return absl::OkStatus();
  TieredRows::Scanned batch;
  const auto scan = [&] {
    PARAMD_ASSIGN_OR_RETURN(batch, candidates->Scan(batch.next, kCandidatesPerBatch));
    return absl::OkStatus();
  };
  const auto remove = [&] { return candidates->RemoveAnywhere(StripedIds(batch.ids), position); };
  do {
    PARAMD_CO_RETURN_IF_ERROR(co_await RetryOnDisk(table, scan));
    co_await BeginRows(table, batch.ids);
    PARAMD_CO_RETURN_IF_ERROR(co_await RetryOnDisk(table, remove));
  } while (batch.next != 0);
  candidates->Trim();
  co_return absl::OkStatus();
}

}  // namespace paramd::server
