#include "server/checkpoint/loader.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "proto/hash.h"
#include "proto/status.h"
#include "server/checkpoint/progress_log.h"
#include "server/checkpoint/stored_rows.h"
#include "server/config/spec_changes.h"

namespace paramd::server {
namespace {

// Blocks do not depend on the number of shards, so each is whole in one file.
absl::Status LoadTensor(const ShardFile& from, const ShardFileMap::Tensor& stored,
                        DenseTensor& tensor, ProgressLog& progress) {
  const BlockMap& blocks = tensor.geometry().blocks;
  const BlockMap& stored_blocks = stored.geometry.blocks;
  if (blocks.block_elements() != stored_blocks.block_elements()) {
    return absl::DataLossError(QuotePath(from.file.path()) + " has other blocks than its manifest");
  }
  int64_t updates = 0;
  PARAMD_RETURN_IF_ERROR(from.file.ReadAt(stored.updates, &updates, sizeof(updates)));
  if (updates < 0 || updates > kMaxStep) {
    return absl::DataLossError(
        absl::StrFormat("%s counts %d updates of a tensor", QuotePath(from.file.path()), updates));
  }
  std::vector<float> image;
  for (int64_t block = 0; block < tensor.block_count(); ++block) {
    const int64_t global = blocks.GlobalOffset(tensor.geometry().shard, tensor.BlockStart(block)) /
                           blocks.block_elements();
    if (stored_blocks.ShardOfBlock(global) != from.shard) continue;
    image.resize(tensor.ImageFloats(block));
    float* to = image.data();
    PARAMD_RETURN_IF_ERROR(stored.ForEachPiece(
        global / from.layout.shard_count(), [&](int64_t offset, int64_t floats) {
          return from.file.ReadAt(offset, std::exchange(to, to + floats), floats * sizeof(float));
        }));
    tensor.LoadBlock(block, image.data(), updates);
    progress.Add(std::ssize(image) * ShardFileMap::kFloatBytes);
  }
  // A shard without blocks has not kept these up.
  if (stored.geometry.local_elements == 0) return absl::OkStatus();
  std::vector<float>& states = tensor.spanning_norm_states();
  return from.file.ReadAt(stored.norms, states.data(), states.size() * sizeof(float));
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

absl::Status LoadFile(const ShardFile& from, const Model& model, const ShardResources& resources,
                      const TellProgress& tell, const std::function<absl::Status()>& go_on) {
  if (const absl::Status status = CheckSameStorage(from.config, model.config); !status.ok()) {
    return absl::DataLossError(absl::StrFormat("%s does not fit its manifest: %s",
                                               QuotePath(from.file.path()), status.message()));
  }
  ProgressLog progress("loading " + QuotePath(from.file.path()), 0, tell);
  const v1::JobSpec& spec = model.layout.spec();
  for (int i = 0; i < spec.tensors_size(); ++i) {
    PARAMD_RETURN_IF_ERROR(go_on());
    PARAMD_ASSIGN_OR_RETURN(const int stored, from.layout.FindTensor(spec.tensors(i).name()));
    PARAMD_RETURN_IF_ERROR(LoadTensor(from, from.map.tensors[stored], *model.tensors[i], progress));
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    PARAMD_ASSIGN_OR_RETURN(const int stored, from.layout.FindTable(spec.tables(i).name()));
    RowTable& table = *model.tables[i];
    const auto load = [&](const ShardFileMap::Rows& rows, RowStore* store) {
      if (store == nullptr) return absl::OkStatus();
      return ReadStoredRows(
          from, rows,
          [&](int64_t id) { return ShardOfRow(id, resources.shard_count) == resources.shard; },
          [&](const StoredRows& batch) {
            PARAMD_RETURN_IF_ERROR(go_on());
            progress.Add(std::ssize(batch.ids) * store->slots().row_bytes());
            return LoadRows(from, batch, table.name(), *store);
          });
    };
    PARAMD_RETURN_IF_ERROR(load(from.map.tables[stored].rows, &table.rows()));
    PARAMD_RETURN_IF_ERROR(load(from.map.tables[stored].candidates, table.candidates()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadCheckpoint(const Path& checkpoint_folder, const v1::Checkpoint& checkpoint,
                            const Model& model, const ShardResources& resources,
                            const TellProgress& tell, const std::function<absl::Status()>& go_on) {
  const int stored_shards = checkpoint.files_size();
  std::map<std::string, int> first_shards;
  if (stored_shards == resources.shard_count) {
    PARAMD_RETURN_IF_ERROR(CheckPlacements(model.layout, first_shards));
  }
  for (int shard = 0; shard < stored_shards; ++shard) {
    if (stored_shards == resources.shard_count && shard != resources.shard) continue;
    const absl::StatusOr<ShardFile> file =
        ShardFile::Open(checkpoint_folder, checkpoint, shard, resources.backend, nullptr, tell);
    // Not damage, so the job does not quietly go back to an older checkpoint.
    if (!file.ok() && stored_shards != resources.shard_count &&
        !Exists(ShardFilePath(checkpoint_folder, shard, stored_shards))) {
      return Forbidden(
          "%s; on another number of shards than %d, each needs the files of all, so copy the "
          ".safetensors files under every old shard's `jobs` to the same paths in its data folder",
          file.status().message(), stored_shards);
    }
    PARAMD_RETURN_IF_ERROR(file.status());
    PARAMD_RETURN_IF_ERROR(
        Within(QuotePath(file->file.path()), CheckPlacements(file->layout, first_shards)));
    PARAMD_RETURN_IF_ERROR(LoadFile(*file, model, resources, tell, go_on));
  }
  for (const auto& table : model.tables) {
    table->rows().FinishLoading();
    if (table->candidates() != nullptr) table->candidates()->FinishLoading();
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
