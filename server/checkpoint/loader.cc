#include "server/checkpoint/loader.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/base/hash.h"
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

// The table's clock starts at 0, so they were written at or before that.
absl::Status LoadRows(const ShardFile& from, const StoredRows& rows, const std::string& table,
                      RowStore& store) {
  std::vector<RowStore::Entry> entries;
  for (size_t i = 0; i < rows.ids.size(); ++i) {
    if (rows.idle[i] < 0 || rows.idle[i] > kMaxStep) {
      return absl::DataLossError(absl::StrFormat("%s counts %d idle steps of a row",
                                                 QuotePath(from.file.path()), rows.idle[i]));
    }
    entries.push_back({.id = rows.ids[i], .written_at = -rows.idle[i], .updates = rows.updates[i]});
  }
  return store.Load(entries, rows.images.data(), table);
}

Task<absl::Status> LoadStore(const ShardFile& from, const ShardFileMap::Rows& stored,
                             const std::string& table, RowStore& store,
                             const ShardResources& resources, BulkWork& work) {
  const auto is_own = [&](int64_t id) {
    return ShardOfRow(id, resources.partition_count) == resources.partition;
  };
  StoredRows rows;
  for (StoredRowReader reader(from, stored); !reader.done();) {
    PARAMD_CO_RETURN_IF_ERROR(reader.Next(is_own, rows));
    if (!rows.ids.empty()) PARAMD_CO_RETURN_IF_ERROR(LoadRows(from, rows, table, store));
    PARAMD_CO_RETURN_IF_ERROR(
        co_await work.Advance(std::ssize(rows.ids) * store.slots().row_bytes()));
  }
  co_return absl::OkStatus();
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

Task<absl::Status> LoadFile(const ShardFile& from, const Model& model,
                            const ShardResources& resources, BulkWork& work) {
  if (const absl::Status status = CheckSameStorage(from.config, model.config); !status.ok()) {
    co_return absl::DataLossError(absl::StrFormat("%s does not fit its manifest: %s",
                                                  QuotePath(from.file.path()), status.message()));
  }
  work.Begin("loading " + QuotePath(from.file.path()), 0);
  const v1::JobSpec& spec = model.layout.spec();
  for (int i = 0; i < spec.tensors_size(); ++i) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int stored, from.layout.FindTensor(spec.tensors(i).name()));
    PARAMD_CO_RETURN_IF_ERROR(
        co_await LoadTensor(from, from.map.tensors[stored], *model.tensors[i], work));
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int stored, from.layout.FindTable(spec.tables(i).name()));
    RowTable& table = *model.tables[i];
    const ShardFileMap::Table& place = from.map.tables[stored];
    PARAMD_CO_RETURN_IF_ERROR(
        co_await LoadStore(from, place.rows, table.name(), table.rows(), resources, work));
    if (table.candidates() == nullptr) continue;
    PARAMD_CO_RETURN_IF_ERROR(co_await LoadStore(from, place.candidates, table.name(),
                                                 *table.candidates(), resources, work));
  }
  co_return absl::OkStatus();
}

}  // namespace

Task<absl::Status> LoadCheckpoint(const Path& checkpoint_folder, const v1::Checkpoint& checkpoint,
                                  const Model& model, const ShardResources& resources,
                                  BulkWork& work) {
  FileSystem& files = resources.folder->files();
  const int stored_shards = checkpoint.files_size();
  std::map<std::string, int> first_shards;
  if (stored_shards == resources.partition_count) {
    PARAMD_CO_RETURN_IF_ERROR(CheckPlacements(model.layout, first_shards));
  }
  for (int shard = 0; shard < stored_shards; ++shard) {
    if (stored_shards == resources.partition_count && shard != resources.partition) continue;
    const absl::StatusOr<ShardFile> file = co_await ShardFile::Open(
        files, checkpoint_folder, checkpoint, shard, resources.backend, nullptr, work);
    // Not damage, so the job does not quietly go back to an older checkpoint.
    if (!file.ok() && stored_shards != resources.partition_count &&
        !files.Exists(ShardFilePath(checkpoint_folder, shard, stored_shards))) {
      co_return Forbidden(
          "%s; on another number of shards than %d, each needs the files of all, so copy the "
          ".safetensors files under every old shard's `jobs` to the same paths in its data folder",
          file.status().message(), stored_shards);
    }
    PARAMD_CO_RETURN_IF_ERROR(file.status());
    PARAMD_CO_RETURN_IF_ERROR(
        Within(QuotePath(file->file.path()), CheckPlacements(file->layout, first_shards)));
    PARAMD_CO_RETURN_IF_ERROR(co_await LoadFile(*file, model, resources, work));
  }
  for (const auto& table : model.tables) {
    table->rows().FinishLoading();
    if (table->candidates() != nullptr) table->candidates()->FinishLoading();
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
