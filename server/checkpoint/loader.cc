#include "server/checkpoint/loader.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/stored_rows.h"
#include "server/config/spec_changes.h"

namespace paramd::server {
namespace {

// Blocks do not depend on the number of shards, so each is whole in one file.
Task<absl::Status> LoadTensor(const ShardFile& from, const ShardFileMap::Tensor& stored,
                              DenseTensor& tensor, BulkWork& work) {
  const BlockMap& blocks = tensor.geometry().blocks;
  const BlockMap& stored_blocks = stored.geometry.blocks;
  if (blocks.block_elements() != stored_blocks.block_elements()) {
    co_return absl::DataLossError(QuotePath(from.file.path()) +
                                  " has other blocks than its manifest");
  }
  int64_t updates = 0;
  PARAMD_CO_RETURN_IF_ERROR(from.file.ReadAt(stored.updates, &updates, sizeof(updates)));
  if (updates < 0 || updates > kMaxStep) {
    co_return absl::DataLossError(
        absl::StrFormat("%s counts %d updates of a tensor", QuotePath(from.file.path()), updates));
  }
  std::vector<float> image;
  for (int64_t block = 0; block < tensor.block_count(); ++block) {
    const int64_t global = blocks.GlobalOffset(tensor.geometry().shard, tensor.BlockStart(block)) /
                           blocks.block_elements();
    if (stored_blocks.ShardOfBlock(global) != from.shard) continue;
    image.resize(tensor.ImageFloats(block));
    float* to = image.data();
    for (const ShardFileMap::Run& run : stored.RunsOf(global / from.layout.shard_count())) {
      PARAMD_CO_RETURN_IF_ERROR(from.file.ReadAt(run.offset, to, run.floats * sizeof(float)));
      to += run.floats;
    }
    tensor.LoadBlock(block, image.data(), updates);
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(std::ssize(image) * ShardFileMap::kFloatBytes));
  }
  // A shard without blocks has not kept these up.
  if (stored.geometry.local_elements == 0) co_return absl::OkStatus();
  std::vector<float>& states = tensor.spanning_norm_states();
  co_return from.file.ReadAt(stored.norms, states.data(), states.size() * sizeof(float));
}

Task<absl::Status> LoadStore(const ShardChain& from, int table, bool is_candidates,
                             TieredRows& store, const ShardResources& resources, BulkWork& work) {
  const auto is_own = [&](int64_t id) {
    return ShardOfRow(id, resources.partition_count) == resources.partition;
  };
  PARAMD_CO_ASSIGN_OR_RETURN(StoredRowReader reader,
                             co_await StoredRowReader::Open(from, table, is_candidates,
                                                            resources.memory.limit_bytes(), work));
  while (!reader.done()) {
    StoredRows rows;
    PARAMD_CO_RETURN_IF_ERROR(reader.Next(is_own, rows));
    const int64_t bytes = std::ssize(rows.ids) * store.hot().slots().row_bytes();
    for (int64_t& time : rows.idle) time = store.hot().clock() - time;
    if (!rows.ids.empty()) {
      PARAMD_CO_RETURN_IF_ERROR(store.Load({std::move(rows.ids), std::move(rows.updates),
                                            std::move(rows.idle), std::move(rows.images)}));
    }
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(bytes));
  }
  co_return absl::OkStatus();
}

// Goes on with the journal that the files have, up to `position`.
absl::Status LoadJournal(const ShardChain& from, int table, bool is_candidates, int64_t position,
                         TieredRows& store) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<ShardChain::Table> links, from.FindTable(table));
  int64_t last = 0;
  for (const ShardChain::Table& link : links) {
    const ShardFileMap::Rows& place = link.place->Of(is_candidates);
    const VerifiedFile& file = link.file->file;
    std::vector<IdJournal::Run> runs(place.run_count);
    PARAMD_RETURN_IF_ERROR(file.ReadAt(place.runs, runs.data(), runs.size() * sizeof(runs[0])));
    store.journal().ForgetThrough(runs.empty() ? position : std::min(runs[0].position, position));
    std::vector<int64_t> ids;
    for (int64_t first = 0; const IdJournal::Run& run : runs) {
      if (run.count == 0) continue;
      if (run.count < 0 || run.count > place.touched_count - first || run.position < last ||
          run.position > position) {
        return absl::DataLossError(QuotePath(file.path()) + " has its changed ids out of order");
      }
      ids.resize(run.count);
      PARAMD_RETURN_IF_ERROR(file.ReadAt(place.touched_ids + first * int64_t{sizeof(int64_t)},
                                         ids.data(), ids.size() * sizeof(int64_t)));
      store.journal().Add(last = run.position, ids, store.size());
      first += run.count;
    }
  }
  return absl::OkStatus();
}

// Unless all agree on the shard of each tensor's first block, some blocks would stay at zero.
absl::Status CheckPlacements(const JobLayout& layout, std::map<std::string, int>& first_shards) {
  for (int i = 0; i < layout.spec().tensors_size(); ++i) {
    const int first = layout.message().placements(i).first_shard();
    if (first_shards.emplace(layout.spec().tensors(i).name(), first).first->second != first) {
      return absl::DataLossError("it places its tensors unlike the rest of its checkpoint");
    }
  }
  return absl::OkStatus();
}

Task<absl::Status> LoadChain(const ShardChain& chain, const Model& model,
                             std::optional<int64_t> journals_through,
                             const ShardResources& resources, BulkWork& work) {
  const ShardFile& from = chain.newest();
  if (const absl::Status status = CheckSameStorage(from.config, model.config); !status.ok()) {
    co_return absl::DataLossError(absl::StrFormat("%s does not fit its manifest: %s",
                                                  QuotePath(from.file.path()), status.message()));
  }
  work.Begin("loading " + QuotePath(from.file.path()), 0);
  const v1::JobSpec& spec = model.layout.spec();
  for (int i = 0; i < spec.tensors_size(); ++i) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int index, from.layout.FindTensor(spec.tensors(i).name()));
    PARAMD_CO_ASSIGN_OR_RETURN(const ShardChain::Tensor stored, chain.FindTensor(index));
    PARAMD_CO_RETURN_IF_ERROR(
        co_await LoadTensor(*stored.file, *stored.place, *model.tensors[i], work));
  }
  for (const std::shared_ptr<RowTable>& table : model.tables) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int index, from.layout.FindTable(table->name()));
    for (int kind = 0; kind < (table->candidates() != nullptr ? 2 : 1); ++kind) {
      const bool is_candidates = kind == 1;
      TieredRows& store = is_candidates ? *table->candidates() : *table->rows();
      PARAMD_CO_RETURN_IF_ERROR(
          co_await LoadStore(chain, index, is_candidates, store, resources, work));
      if (!journals_through) continue;
      PARAMD_CO_RETURN_IF_ERROR(LoadJournal(chain, index, is_candidates, *journals_through, store));
    }
  }
  co_return absl::OkStatus();
}

// Makes the model count as changed at `position`, as far as it will not know better.
void StartHistory(const Model& model, int64_t position, const ChangeCursor* cursor,
                  bool has_journals) {
  for (const auto& tensor : model.tensors) tensor->MarkChanged(position);
  for (size_t i = 0; i < model.tables.size(); ++i) {
    RowTable& table = *model.tables[i];
    if (cursor != nullptr) table.SetClock(cursor->clocks[i]);
    if (has_journals) continue;
    table.rows()->journal().ForgetThrough(position);
    if (table.candidates() != nullptr) table.candidates()->journal().ForgetThrough(position);
  }
}

}  // namespace

Task<absl::Status> LoadCheckpoint(const Path& checkpoint_folder, const v1::Checkpoint& checkpoint,
                                  const Model& model, int64_t position, const ChangeCursor* cursor,
                                  const ShardResources& resources, BulkWork& work) {
  FileSystem& files = resources.folder->files();
  const int stored_shards = checkpoint.files_size();
  // Its writer may have died before it had synced the manifest's name, and a log is about to lead
  // on from it.
  if (resources.partition == 0) {
    const absl::Status synced = files.SyncFolder(checkpoint_folder);
    if (!synced.ok() && !absl::IsNotFound(synced))
      co_return absl::UnavailableError(synced.message());
  }
  // The journals of several files would have to be merged.
  std::optional<int64_t> journals_through;
  if (cursor != nullptr && stored_shards == resources.partition_count) journals_through = position;
  StartHistory(model, position, cursor, journals_through.has_value());
  const ShardChain::KnownSums none;
  std::map<std::string, int> first_shards;
  if (stored_shards == resources.partition_count) {
    PARAMD_CO_RETURN_IF_ERROR(CheckPlacements(model.layout, first_shards));
  }
  for (int shard = 0; shard < stored_shards; ++shard) {
    if (stored_shards == resources.partition_count && shard != resources.partition) continue;
    const absl::StatusOr<ShardChain> chain = co_await ShardChain::Open(
        files, checkpoint_folder, checkpoint, shard, resources.backend, none, work);
    // Not damage, so the job does not quietly go back to an older checkpoint.
    if (!chain.ok() && stored_shards != resources.partition_count &&
        !files.Exists(ShardFilePath(checkpoint_folder, shard, stored_shards))) {
      co_return Forbidden(
          "%s; on another number of shards than %d, each needs the files of all, so start the "
          "old shards with --cluster, and then use `paramd resize`",
          chain.status().message(), stored_shards);
    }
    PARAMD_CO_RETURN_IF_ERROR(chain.status());
    const ShardFile& file = chain->newest();
    PARAMD_CO_RETURN_IF_ERROR(
        Within(QuotePath(file.file.path()), CheckPlacements(file.layout, first_shards)));
    PARAMD_CO_RETURN_IF_ERROR(co_await LoadChain(*chain, model, journals_through, resources, work));
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
