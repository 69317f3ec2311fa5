#include "server/checkpoint/checkpoint_reads.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "proto/chunk_codec.h"
#include "proto/hash.h"
#include "proto/text.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/stored_rows.h"
#include "server/config/names.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxRemembered = 4096;
constexpr size_t kMaxRememberedSums = size_t{8} << 20;

// Reads one file into messages of about a chunk each.
class FileRead {
 public:
  FileRead(const ShardFile& from, bool average, const CheckpointReads::Send& send)
      : from_(from), average_(average), send_(send) {}

  absl::Status AddTensor(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, from_.layout.FindTensor(name));
    const ShardFileMap::Tensor& tensor = from_.map.tensors[index];
    const DenseTensor::Geometry& geometry = tensor.geometry;
    int64_t updates = 0;
    PARAMD_RETURN_IF_ERROR(from_.file.ReadAt(tensor.updates, &updates, sizeof(updates)));
    const int slot = average_ && geometry.has_average && updates > 0 ? geometry.state_slots : 0;
    for (int64_t block = 0; block < geometry.blocks.LocalBlocks(from_.shard); ++block) {
      const int64_t start = block * geometry.blocks.block_elements();
      v1::Tensor& piece = *response_.mutable_weights()->add_dense();
      piece.set_name(name);
      LabelWords(from_.layout.spec().tensors(index), piece);
      piece.set_offset(geometry.blocks.GlobalOffset(from_.shard, start));
      std::string& data = *piece.mutable_data();
      data.resize(geometry.blocks.BlockSize(from_.shard, block) * sizeof(float));
      PARAMD_RETURN_IF_ERROR(from_.file.ReadAt(
          tensor.values + (slot * geometry.local_elements + start) * ShardFileMap::kFloatBytes,
          data.data(), data.size()));
      PARAMD_RETURN_IF_ERROR(Count(data.size() + name.size() + kPieceOverheadBytes));
    }
    return absl::OkStatus();
  }

  absl::Status AddTable(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int table, from_.layout.FindTable(name));
    return AddStoredRows(table, [](int64_t /*id*/) { return true; });
  }

  absl::Status AddTensorState(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, from_.layout.FindTensor(name));
    const ShardFileMap::Tensor& tensor = from_.map.tensors[index];
    const DenseTensor::Geometry& geometry = tensor.geometry;
    int64_t updates = 0;
    PARAMD_RETURN_IF_ERROR(from_.file.ReadAt(tensor.updates, &updates, sizeof(updates)));
    const auto add = [&](int slot, int64_t offset, int64_t at, int64_t floats) {
      v1::StatePiece& piece = *response_.add_state();
      piece.set_tensor(name);
      piece.set_updates(updates);
      piece.set_slot(slot);
      piece.set_offset(offset);
      std::string& data = *piece.mutable_data();
      data.resize(floats * sizeof(float));
      if (floats > 0) PARAMD_RETURN_IF_ERROR(from_.file.ReadAt(at, data.data(), data.size()));
      return Count(data.size() + name.size() + kPieceOverheadBytes);
    };
    for (int64_t block = 0; block < geometry.blocks.LocalBlocks(from_.shard); ++block) {
      const int64_t offset =
          geometry.blocks.GlobalOffset(from_.shard, block * geometry.blocks.block_elements());
      // The weights come first, and the state of the norms last.
      int slot = -2;
      PARAMD_RETURN_IF_ERROR(tensor.ForEachPiece(block, [&](int64_t at, int64_t floats) {
        if (++slot < 0) return absl::OkStatus();
        if (slot < geometry.state_slots) return add(slot, offset, at, floats);
        if (offset > 0 || !geometry.has_norm_state || geometry.SpanningNorms() == 0) {
          return add(slot, geometry.NormStatesIn(offset), at, floats);
        }
        return add(slot, 0, tensor.norms, geometry.SpanningNorms());
      }));
    }
    return absl::OkStatus();
  }

  absl::Status AddTableState(const std::string& name) {
    PARAMD_ASSIGN_OR_RETURN(const int index, from_.layout.FindTable(name));
    const ShardFileMap::Table& table = from_.map.tables[index];
    PARAMD_RETURN_IF_ERROR(
        AddImages(name, table.rows, *response_.mutable_weights()->mutable_sparse()));
    return AddImages(name, table.candidates, *response_.mutable_candidates());
  }

  absl::Status AddLookup(const v1::Rows& lookup) {
    PARAMD_ASSIGN_OR_RETURN(const int table, from_.layout.FindTable(lookup.table()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count, CountItems(lookup.ids(), sizeof(int64_t), "ids"));
    absl::flat_hash_set<int64_t> missing;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = IdAt(lookup.ids(), i);
      PARAMD_RETURN_IF_ERROR(from_.layout.CheckId(table, id));
      if (ShardOfRow(id, from_.layout.shard_count()) == from_.shard) missing.insert(id);
    }
    if (missing.empty()) return absl::OkStatus();
    PARAMD_RETURN_IF_ERROR(AddStoredRows(table, [&](int64_t id) { return missing.erase(id) > 0; }));

    const v1::JobSpec& spec = from_.layout.spec();
    const RowInitializer initializer(spec.tables(table), spec.seed());
    std::vector<float> row(spec.tables(table).dim());
    for (const int64_t id : missing) {
      initializer.Fill(id, row);
      PARAMD_RETURN_IF_ERROR(AddRow(spec.tables(table), id, row.data()));
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (std::exchange(bytes_, 0) == 0) return absl::OkStatus();
    PARAMD_RETURN_IF_ERROR(send_(response_));
    response_.mutable_weights()->Clear();
    response_.clear_state();
    response_.clear_candidates();
    return absl::OkStatus();
  }

 private:
  absl::Status Count(size_t bytes) {
    bytes_ += bytes;
    return bytes_ < kChunkBytes ? absl::OkStatus() : Flush();
  }

  absl::Status AddImages(const std::string& table, const ShardFileMap::Rows& stored,
                         google::protobuf::RepeatedPtrField<v1::Rows>& pieces) {
    const auto all = [](int64_t /*id*/) { return true; };
    return ReadStoredRows(from_, stored, all, [&](const StoredRows& rows) {
      v1::Rows& piece = *pieces.Add();
      const std::vector<int64_t> updates(rows.updates.begin(), rows.updates.end());
      const size_t bytes = rows.ids.size() * sizeof(int64_t);
      piece.set_table(table);
      piece.set_ids(rows.ids.data(), bytes);
      piece.set_updates(updates.data(), bytes);
      piece.set_idle(rows.idle.data(), bytes);
      piece.set_data(rows.images.data(), rows.images.size() * sizeof(float));
      return Count(piece.ByteSizeLong());
    });
  }

  template <class Wanted>
  absl::Status AddStoredRows(int table, const Wanted& wanted) {
    const v1::TableSpec& spec = from_.layout.spec().tables(table);
    const kernels::OptimizerTraits& traits = from_.config.tables[table].optimizer->traits();
    const ShardFileMap::Rows& stored = from_.map.tables[table].rows;
    const int64_t floats = stored.image_floats;
    return ReadStoredRows(from_, stored, wanted, [&](const StoredRows& rows) {
      for (int64_t i = 0; i < std::ssize(rows.ids); ++i) {
        const int slot =
            average_ && traits.has_average && rows.updates[i] > 0 ? traits.state_slots : 0;
        PARAMD_RETURN_IF_ERROR(
            AddRow(spec, rows.ids[i], &rows.images[i * floats + slot * spec.dim()]));
      }
      return absl::OkStatus();
    });
  }

  absl::Status AddRow(const v1::TableSpec& table, int64_t id, const float* row) {
    auto& pieces = *response_.mutable_weights()->mutable_sparse();
    size_t bytes = sizeof(id) + table.dim() * sizeof(float);
    if (pieces.empty() || pieces.rbegin()->table() != table.name()) {
      pieces.Add()->set_table(table.name());
      bytes += table.name().size() + kPieceOverheadBytes;
    }
    v1::Rows& piece = *pieces.rbegin();
    piece.mutable_ids()->append(reinterpret_cast<const char*>(&id), sizeof(id));
    piece.mutable_data()->append(reinterpret_cast<const char*>(row), table.dim() * sizeof(float));
    return Count(bytes);
  }

  const ShardFile& from_;
  const bool average_;
  const CheckpointReads::Send& send_;
  v1::ReadCheckpointResponse response_;
  size_t bytes_ = 0;
};

}  // namespace

absl::StatusOr<ShardFile> CheckpointReads::Open(const v1::Checkpoint& checkpoint, int shard) {
  const Path folder = resources_.folder->CheckpointFolder(checkpoint.job(), checkpoint.id());
  if (!Exists(folder)) {
    return absl::NotFoundError(absl::StrFormat(
        "checkpoint %s of job %s is gone; only those with a tag, and the newest, are kept",
        checkpoint.id(), Quote(checkpoint.job())));
  }
  const std::string key = ShardFilePath(folder, shard, checkpoint.files_size()).string() +
                          checkpoint.files(shard).xxh64();
  mu_.Lock();
  const auto found = verified_.find(key);
  const VerifiedFile::BlockSums known = found == verified_.end() ? nullptr : found->second;
  mu_.Unlock();
  PARAMD_ASSIGN_OR_RETURN(ShardFile file, ShardFile::Open(folder, checkpoint, shard,
                                                          resources_.backend, known, nullptr));
  if (known != nullptr) return file;
  const absl::MutexLock lock(&mu_);
  if (verified_.size() >= kMaxRemembered || verified_sums_ > kMaxRememberedSums) {
    verified_.clear();
    verified_sums_ = 0;
  }
  verified_[key] = file.file.sums();
  verified_sums_ += file.file.sums()->size();
  return file;
}

absl::StatusOr<ShardFile> CheckpointReads::OpenTemporary(const v1::Checkpoint& checkpoint,
                                                         int shard) {
  mu_.Lock();
  const auto found = temporaries_.find(checkpoint.id());
  const std::shared_ptr<const Temporary> kept =
      found == temporaries_.end() ? nullptr : found->second;
  mu_.Unlock();
  if (kept == nullptr) {
    return absl::NotFoundError(
        "the snapshot is gone: the call that opened it has ended, or a shard has restarted");
  }
  PARAMD_ASSIGN_OR_RETURN(
      VerifiedFile file, VerifiedFile::Open({kept, &kept->file}, checkpoint.files(shard), nullptr));
  return ShardFile::Read(std::move(file), checkpoint, shard, resources_.backend);
}

void CheckpointReads::ExpectTemporary(const std::string& id) {
  const absl::MutexLock lock(&mu_);
  temporaries_[id] = nullptr;
}

void CheckpointReads::KeepTemporary(const std::string& id,
                                    std::shared_ptr<const Temporary> temporary) {
  const absl::MutexLock lock(&mu_);
  if (const auto found = temporaries_.find(id); found != temporaries_.end()) {
    found->second = std::move(temporary);
  }
}

// The file is closed after the lock is released, since freeing a large one takes a while.
void CheckpointReads::DropTemporary(const std::string& id) {
  mu_.Lock();
  const auto dropped = temporaries_.extract(id);
  mu_.Unlock();
}

bool CheckpointReads::HasTemporaries() {
  const absl::MutexLock lock(&mu_);
  return std::ranges::any_of(temporaries_, [](const auto& one) { return one.second != nullptr; });
}

void CheckpointReads::DropTemporaries() {
  mu_.Lock();
  const auto dropped = std::exchange(temporaries_, {});
  mu_.Unlock();
}

absl::Status CheckpointReads::Read(const v1::ReadCheckpointRequest& request, const Send& send) {
  const v1::Checkpoint& checkpoint = request.checkpoint();
  const bool is_temporary = checkpoint.id().starts_with(kSnapshotPrefix);
  if (resources_.folder == nullptr && !is_temporary) return NoDataFolder();
  PARAMD_RETURN_IF_ERROR(CheckJobName(checkpoint.job()));
  if (!(is_temporary || IsCheckpointId(checkpoint.id())) || checkpoint.files().empty()) {
    return Invalid("the checkpoint %s is not one that GetCheckpoint gave", Quote(checkpoint.id()));
  }
  for (int shard = resources_.shard; shard < checkpoint.files_size();
       shard += resources_.shard_count) {
    PARAMD_ASSIGN_OR_RETURN(const ShardFile file, is_temporary ? OpenTemporary(checkpoint, shard)
                                                               : Open(checkpoint, shard));
    if (request.average()) PARAMD_RETURN_IF_ERROR(file.config.CheckHasAverage());
    FileRead read(file, request.average(), send);
    const auto add_tensor = request.state() ? &FileRead::AddTensorState : &FileRead::AddTensor;
    const auto add_table = request.state() ? &FileRead::AddTableState : &FileRead::AddTable;
    for (const auto& name : request.tensors()) PARAMD_RETURN_IF_ERROR((read.*add_tensor)(name));
    for (const auto& name : request.tables()) PARAMD_RETURN_IF_ERROR((read.*add_table)(name));
    for (const v1::Rows& lookup : request.lookups()) PARAMD_RETURN_IF_ERROR(read.AddLookup(lookup));
    PARAMD_RETURN_IF_ERROR(read.Flush());
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
