#include "server/checkpoint/checkpoint_reads.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/stored_rows.h"
#include "server/config/names.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxRemembered = 4096;
constexpr size_t kMaxRememberedSums = size_t{8} << 20;

// Reads one shard's files into messages of about a chunk each.
class FileRead {
 public:
  FileRead(const ShardChain& chain, bool average, int64_t limit_bytes,
           const CheckpointReads::Send& send, BulkWork& work)
      : chain_(chain),
        from_(chain.newest()),
        average_(average),
        limit_bytes_(limit_bytes),
        send_(send),
        work_(work) {}

  Task<absl::Status> AddTensor(const std::string& name) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int index, from_.layout.FindTensor(name));
    PARAMD_CO_ASSIGN_OR_RETURN(const ShardChain::Tensor stored, chain_.FindTensor(index));
    const VerifiedFile& file = stored.file->file;
    const ShardFileMap::Tensor& tensor = *stored.place;
    const DenseTensor::Geometry& geometry = tensor.geometry;
    int64_t updates = 0;
    PARAMD_CO_RETURN_IF_ERROR(file.ReadAt(tensor.updates, &updates, sizeof(updates)));
    const int slot = average_ && geometry.has_average && updates > 0 ? geometry.state_slots : 0;
    for (int64_t block = 0; block < geometry.blocks.LocalBlocks(from_.shard); ++block) {
      const int64_t start = block * geometry.blocks.block_elements();
      v1::Tensor& piece = *response_.mutable_weights()->add_dense();
      piece.set_name(name);
      LabelWords(from_.layout.spec().tensors(index), piece);
      piece.set_offset(geometry.blocks.GlobalOffset(from_.shard, start));
      std::string& data = *piece.mutable_data();
      data.resize(geometry.blocks.BlockSize(from_.shard, block) * sizeof(float));
      PARAMD_CO_RETURN_IF_ERROR(file.ReadAt(
          tensor.values + (slot * geometry.local_elements + start) * ShardFileMap::kFloatBytes,
          data.data(), data.size()));
      PARAMD_CO_RETURN_IF_ERROR(co_await Count(data.size() + name.size() + kPieceOverheadBytes));
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> AddTable(const std::string& name) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int table, from_.layout.FindTable(name));
    co_return co_await AddStoredRows(table, AnyId);
  }

  Task<absl::Status> AddTensorState(const std::string& name) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int index, from_.layout.FindTensor(name));
    PARAMD_CO_ASSIGN_OR_RETURN(const ShardChain::Tensor stored, chain_.FindTensor(index));
    const VerifiedFile& file = stored.file->file;
    const ShardFileMap::Tensor& tensor = *stored.place;
    const DenseTensor::Geometry& geometry = tensor.geometry;
    int64_t updates = 0;
    PARAMD_CO_RETURN_IF_ERROR(file.ReadAt(tensor.updates, &updates, sizeof(updates)));
    for (int64_t block = 0; block < geometry.blocks.LocalBlocks(from_.shard); ++block) {
      const int64_t start =
          geometry.blocks.GlobalOffset(from_.shard, block * geometry.blocks.block_elements());
      // The weights come first, and the state of the norms last.
      const std::vector<ShardFileMap::Run> runs = tensor.RunsOf(block);
      for (int slot = 0; slot <= geometry.state_slots; ++slot) {
        ShardFileMap::Run run = runs[1 + slot];
        const bool is_norms = slot == geometry.state_slots;
        if (is_norms && start == 0 && geometry.has_norm_state && geometry.SpanningNorms() > 0) {
          run = {tensor.norms, geometry.SpanningNorms()};
        }
        v1::StatePiece& piece = *response_.add_state();
        piece.set_tensor(name);
        piece.set_updates(updates);
        piece.set_slot(slot);
        piece.set_offset(is_norms ? geometry.NormStatesIn(start) : start);
        std::string& data = *piece.mutable_data();
        data.resize(run.floats * sizeof(float));
        if (!data.empty())
          PARAMD_CO_RETURN_IF_ERROR(file.ReadAt(run.offset, data.data(), data.size()));
        PARAMD_CO_RETURN_IF_ERROR(co_await Count(data.size() + name.size() + kPieceOverheadBytes));
      }
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> AddTableState(const std::string& name) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int index, from_.layout.FindTable(name));
    PARAMD_CO_RETURN_IF_ERROR(co_await AddImages(name, index, /*is_candidates=*/false,
                                                 *response_.mutable_weights()->mutable_sparse()));
    co_return co_await AddImages(name, index, /*is_candidates=*/true,
                                 *response_.mutable_candidates());
  }

  Task<absl::Status> AddLookup(const v1::Rows& lookup) {
    PARAMD_CO_ASSIGN_OR_RETURN(const int table, from_.layout.FindTable(lookup.table()));
    PARAMD_CO_ASSIGN_OR_RETURN(const int64_t count,
                               CountItems(lookup.ids(), sizeof(int64_t), "ids"));
    absl::flat_hash_set<int64_t> missing;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = IdAt(lookup.ids(), i);
      PARAMD_CO_RETURN_IF_ERROR(from_.layout.CheckId(table, id));
      if (ShardOfRow(id, from_.layout.shard_count()) == from_.shard) missing.insert(id);
    }
    if (missing.empty()) co_return absl::OkStatus();
    const auto is_wanted = [&](int64_t id) { return missing.erase(id) > 0; };
    PARAMD_CO_RETURN_IF_ERROR(co_await AddStoredRows(table, is_wanted));

    const v1::JobSpec& spec = from_.layout.spec();
    const RowInitializer initializer(spec.tables(table), spec.seed());
    std::vector<float> row(spec.tables(table).dim());
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = IdAt(lookup.ids(), i);
      if (missing.erase(id) == 0) continue;
      initializer.Fill(id, row);
      AddRow(spec.tables(table), id, row.data());
      if (is_full()) PARAMD_CO_RETURN_IF_ERROR(co_await Flush());
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> Flush() {
    if (std::exchange(bytes_, 0) == 0) co_return absl::OkStatus();
    PARAMD_CO_RETURN_IF_ERROR(co_await send_(response_));
    // Sending may have ended in another lane.
    co_await work_.call().executor().SwitchTo(Lane::kBulk);
    response_.mutable_weights()->Clear();
    response_.clear_state();
    response_.clear_candidates();
    co_return absl::OkStatus();
  }

 private:
  static bool AnyId(int64_t /*id*/) { return true; }
  bool is_full() const { return bytes_ >= kChunkBytes; }

  Task<absl::Status> Count(size_t bytes) {
    bytes_ += bytes;
    if (!is_full()) co_return absl::OkStatus();
    co_return co_await Flush();
  }

  Task<absl::Status> AddImages(const std::string& table, int index, bool is_candidates,
                               google::protobuf::RepeatedPtrField<v1::Rows>& pieces) {
    PARAMD_CO_ASSIGN_OR_RETURN(
        StoredRowReader reader,
        co_await StoredRowReader::Open(chain_, index, is_candidates, limit_bytes_, work_));
    for (StoredRows rows; !reader.done();) {
      PARAMD_CO_RETURN_IF_ERROR(reader.Next(AnyId, rows));
      if (rows.ids.empty()) continue;
      v1::Rows& piece = *pieces.Add();
      const std::vector<int64_t> updates(rows.updates.begin(), rows.updates.end());
      const size_t bytes = rows.ids.size() * sizeof(int64_t);
      piece.set_table(table);
      piece.set_ids(rows.ids.data(), bytes);
      piece.set_updates(updates.data(), bytes);
      piece.set_idle(rows.idle.data(), bytes);
      piece.set_data(rows.images.data(), rows.images.size() * sizeof(float));
      PARAMD_CO_RETURN_IF_ERROR(co_await Count(piece.ByteSizeLong()));
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> AddStoredRows(int table, StoredRowReader::Wanted wanted) {
    const v1::TableSpec& spec = from_.layout.spec().tables(table);
    const kernels::OptimizerTraits& traits = from_.config.tables[table].optimizer->traits();
    PARAMD_CO_ASSIGN_OR_RETURN(StoredRowReader reader,
                               co_await StoredRowReader::Open(
                                   chain_, table, /*is_candidates=*/false, limit_bytes_, work_));
    for (StoredRows rows; !reader.done();) {
      PARAMD_CO_RETURN_IF_ERROR(reader.Next(wanted, rows));
      for (int64_t i = 0; i < std::ssize(rows.ids); ++i) {
        const int slot =
            average_ && traits.has_average && rows.updates[i] > 0 ? traits.state_slots : 0;
        AddRow(spec, rows.ids[i], &rows.images[i * reader.image_floats() + slot * spec.dim()]);
        if (is_full()) PARAMD_CO_RETURN_IF_ERROR(co_await Flush());
      }
      // A lookup may go through many rows without sending any.
      PARAMD_CO_RETURN_IF_ERROR(
          co_await work_.Advance(std::ssize(rows.images) * ShardFileMap::kFloatBytes));
    }
    co_return absl::OkStatus();
  }

  void AddRow(const v1::TableSpec& table, int64_t id, const float* row) {
    auto& pieces = *response_.mutable_weights()->mutable_sparse();
    size_t bytes = sizeof(id) + table.dim() * sizeof(float);
    if (pieces.empty() || pieces.rbegin()->table() != table.name()) {
      pieces.Add()->set_table(table.name());
      bytes += table.name().size() + kPieceOverheadBytes;
    }
    v1::Rows& piece = *pieces.rbegin();
    piece.mutable_ids()->append(reinterpret_cast<const char*>(&id), sizeof(id));
    piece.mutable_data()->append(reinterpret_cast<const char*>(row), table.dim() * sizeof(float));
    bytes_ += bytes;
  }

  const ShardChain& chain_;
  const ShardFile& from_;
  const bool average_;
  const int64_t limit_bytes_;
  const CheckpointReads::Send& send_;
  BulkWork& work_;
  v1::ReadCheckpointResponse response_;
  size_t bytes_ = 0;
};

}  // namespace

Task<absl::StatusOr<ShardChain>> CheckpointReads::Open(const v1::Checkpoint& checkpoint, int shard,
                                                       BulkWork& work) {
  const Path folder = resources_.folder->CheckpointFolder(checkpoint.job(), checkpoint.id());
  FileSystem& files = resources_.folder->files();
  if (!files.Exists(folder)) {
    co_return absl::NotFoundError(absl::StrFormat(
        "checkpoint %s of job %s is gone; only those with a tag, and the newest, are kept",
        checkpoint.id(), Quote(checkpoint.job())));
  }
  std::vector<std::string> keys;
  const ShardChain::KnownSums known = [&](const Path& path, const std::string& xxh64) {
    const absl::MutexLock lock(&mu_);
    const auto found = verified_.find(keys.emplace_back(path.string() + xxh64));
    return found != verified_.end() ? found->second : nullptr;
  };
  PARAMD_CO_ASSIGN_OR_RETURN(
      ShardChain chain,
      co_await ShardChain::Open(files, folder, checkpoint, shard, resources_.backend, known, work));
  const absl::MutexLock lock(&mu_);
  if (verified_.contains(keys.back())) co_return chain;
  if (verified_.size() >= kMaxRemembered || verified_sums_ > kMaxRememberedSums) {
    verified_.clear();
    verified_sums_ = 0;
  }
  for (size_t i = 0; const ShardFile& file : chain.files()) {
    verified_[keys[i++]] = file.file.sums();
    verified_sums_ += file.file.sums()->size();
  }
  co_return chain;
}

Task<absl::StatusOr<ShardChain>> CheckpointReads::OpenTemporary(const v1::Checkpoint& checkpoint,
                                                                int shard, BulkWork& work) {
  PARAMD_CO_ASSIGN_OR_RETURN(const auto kept, temporaries_.Find(checkpoint.id()));
  if (kept->file == nullptr)
    co_return Invalid("%s is an id for ReadChanges", Quote(checkpoint.id()));
  const std::shared_ptr<const OpenFile> opened(kept, kept->file.get());
  PARAMD_CO_ASSIGN_OR_RETURN(
      VerifiedFile file,
      co_await VerifiedFile::Open(opened, checkpoint.files(shard), nullptr, work));
  co_return ShardChain::Of(std::move(file), checkpoint, shard, resources_.backend);
}

Task<absl::Status> CheckpointReads::Read(const v1::ReadCheckpointRequest& request, const Send& send,
                                         const Call& call) {
  const v1::Checkpoint& checkpoint = request.checkpoint();
  const bool is_temporary = checkpoint.id().starts_with(kSnapshotPrefix);
  if (resources_.folder == nullptr && !is_temporary) co_return NoDataFolder();
  PARAMD_CO_RETURN_IF_ERROR(CheckJobName(checkpoint.job()));
  if (!(is_temporary || IsCheckpointId(checkpoint.id())) || checkpoint.files().empty()) {
    co_return Invalid("the checkpoint %s is not one that GetCheckpoint gave",
                      Quote(checkpoint.id()));
  }
  co_await resources_.executor.SwitchTo(Lane::kBulk);
  const absl::Status status = co_await CatchErrors(ReadFiles(request, send, call));
  if (absl::IsDataLoss(status) && !is_temporary)
    resources_.folder->NoteDamagedFiles(checkpoint.job());
  co_await resources_.executor.SwitchTo(Lane::kCalls);
  co_return status;
}

Task<absl::Status> CheckpointReads::ReadFiles(const v1::ReadCheckpointRequest& request,
                                              const Send& send, const Call& call) {
  const v1::Checkpoint& checkpoint = request.checkpoint();
  const auto open = checkpoint.id().starts_with(kSnapshotPrefix) ? &CheckpointReads::OpenTemporary
                                                                 : &CheckpointReads::Open;
  const auto add_tensor = request.state() ? &FileRead::AddTensorState : &FileRead::AddTensor;
  const auto add_table = request.state() ? &FileRead::AddTableState : &FileRead::AddTable;
  BulkWork work(call);
  for (int shard = resources_.partition; shard < checkpoint.files_size();
       shard += resources_.partition_count) {
    PARAMD_CO_ASSIGN_OR_RETURN(const ShardChain chain,
                               co_await (this->*open)(checkpoint, shard, work));
    const ShardFile& file = chain.newest();
    if (request.average()) PARAMD_CO_RETURN_IF_ERROR(file.config.CheckHasAverage());
    work.Begin("reading " + QuotePath(file.file.path()), 0);
    FileRead read(chain, request.average(), resources_.memory.limit_bytes(), send, work);
    for (const auto& name : request.tensors())
      PARAMD_CO_RETURN_IF_ERROR(co_await (read.*add_tensor)(name));
    for (const auto& name : request.tables())
      PARAMD_CO_RETURN_IF_ERROR(co_await (read.*add_table)(name));
    for (const v1::Rows& lookup : request.lookups())
      PARAMD_CO_RETURN_IF_ERROR(co_await read.AddLookup(lookup));
    PARAMD_CO_RETURN_IF_ERROR(co_await read.Flush());
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
