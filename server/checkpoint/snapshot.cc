#include "server/checkpoint/snapshot.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "server/checkpoint/checksum.h"

namespace paramd::server {
namespace {

constexpr int64_t kRoomForLogsBytes = int64_t{128} << 10;

using Entries = std::span<const RowStore::Entry>;

// Calls visit(rows) for about a chunk's worth at a time, while it returns true.
template <class Visit>
void ForEachBatch(const RowStore& store, Entries rows, const Visit& visit) {
  const size_t most = kChunkBytes / (store.image_floats() * sizeof(float) + sizeof(rows[0])) + 1;
  for (size_t at = 0; at < rows.size(); at += most) {
    if (!visit(rows.subspan(at, std::min(most, rows.size() - at)))) return;
  }
}

template <class Item>
absl::Status WriteItems(const File& file, int64_t array, int64_t first,
                        const std::vector<Item>& items) {
  return file.WriteAt(array + first * int64_t{sizeof(Item)}, items.data(),
                      items.size() * sizeof(Item));
}

}  // namespace

Snapshot::Snapshot(const std::shared_ptr<const Model>& model, const ShardResources& resources,
                   const v1::Names* only)
    : model_(only != nullptr ? model->Only(*only) : model), resources_(resources) {
  for (int i = 0; i < std::ssize(model_->tensors); ++i) {
    DenseTensor& tensor = *model_->tensors[i];
    tensor_places_[model->layout.FindTensor(model_->layout.spec().tensors(i).name()).value()] = i;
    tensors_.push_back({tensor.updates(), tensor.spanning_norm_states()});
  }
  for (int i = 0; i < std::ssize(model_->tables); ++i) {
    const RowTable& table = *model_->tables[i];
    table_places_[model->layout.FindTable(table.name()).value()] = i;
    const auto add = [&](const RowStore* store) -> int64_t {
      if (store == nullptr) return 0;
      stores_.push_back(
          {store, i, store != &table.rows(), table.clock(), store->slots().WhichAreFree()});
      return store->size();
    };
    first_stores_.push_back(static_cast<int>(stores_.size()));
    counts_.push_back({add(&table.rows()), add(table.candidates())});
  }
  first_stores_.push_back(static_cast<int>(stores_.size()));
}

void Snapshot::End() {
  const absl::MutexLock lock(&mu_);
  ended_ = true;
  copies_.clear();
}

bool Snapshot::ended() const {
  const absl::MutexLock lock(&mu_);
  return ended_;
}

void Snapshot::TakeBlock(int tensor, Piece& piece) {
  piece.index = tensor;
  piece.block = tensors_[tensor].blocks_taken++;
  piece.images.resize(model_->tensors[tensor]->ImageFloats(piece.block));
  model_->tensors[tensor]->SaveBlock(piece.block, piece.images.data());
}

void Snapshot::TakeRows(int store, Entries rows, Piece& piece) {
  piece.index = store;
  StoreProgress& progress = stores_[store];
  for (const RowStore::Entry& row : rows) {
    if (!progress.IsDue(row)) continue;
    progress.taken[row.slot] = true;
    piece.rows.push_back(row);
  }
  piece.images.resize(piece.rows.size() * progress.store->image_floats());
  progress.store->Save(piece.rows, piece.images.data());
}

template <class Needed>
std::optional<MemoryPool::Reservation> Snapshot::AwaitMemory(int64_t floats, const Needed& needed) {
  while (!ended_ && needed()) {
    if (auto reservation = resources_.memory.TryCopy(floats * ShardFileMap::kFloatBytes)) {
      return reservation;
    }
    const auto moved = [this, before = pieces_written_] {
      return pieces_written_ != before || ended_;
    };
    mu_.Await(absl::Condition(&moved));
  }
  return std::nullopt;
}

void Snapshot::PreserveTensor(int index) {
  if (!tensor_places_.contains(index)) return;
  const int tensor = tensor_places_.at(index);
  const DenseTensor& stored = *model_->tensors[tensor];
  const auto needed = [&] { return tensors_[tensor].blocks_taken < stored.block_count(); };
  while (stored.block_count() > 0) {
    // Released after each block, so that the writer gets on meanwhile.
    const absl::MutexLock lock(&mu_);
    std::optional<MemoryPool::Reservation> memory = AwaitMemory(stored.ImageFloats(0), needed);
    if (!memory) return;
    TakeBlock(tensor, copies_.emplace_back(Piece{.reservation = *std::move(memory)}));
  }
}

void Snapshot::PreserveRows(int index, std::span<const int64_t> ids) {
  if (!table_places_.contains(index)) return;
  const int table = table_places_.at(index);
  for (int store = first_stores_[table]; store < first_stores_[table + 1]; ++store) {
    PreserveStore(store, ids);
  }
}

void Snapshot::PreserveStore(int store, std::span<const int64_t> ids) {
  const RowStore& stored = *stores_[store].store;
  std::vector<RowStore::Entry> rows = stored.Find(ids);
  const auto is_due = [&](const RowStore::Entry& row) { return stores_[store].IsDue(row); };
  {
    const absl::MutexLock lock(&mu_);
    std::erase_if(rows, std::not_fn(is_due));
  }
  const size_t row_floats = stored.image_floats() + sizeof(RowStore::Entry) / sizeof(float);
  ForEachBatch(stored, rows, [&](Entries batch) {
    const absl::MutexLock lock(&mu_);
    std::optional<MemoryPool::Reservation> memory =
        AwaitMemory(static_cast<int64_t>(batch.size() * row_floats),
                    [&] { return std::any_of(batch.begin(), batch.end(), is_due); });
    if (memory)
      TakeRows(store, batch, copies_.emplace_back(Piece{.reservation = *std::move(memory)}));
    return !ended_;
  });
}

absl::Status Snapshot::WritePiece(const File& file, const ShardFileMap& map, const Piece& piece) {
  if (piece.images.empty() && piece.rows.empty()) return absl::OkStatus();
  progress_->Add(std::ssize(piece.images) * ShardFileMap::kFloatBytes);
  if (piece.block >= 0) {
    const float* image = piece.images.data();
    return map.tensors[piece.index].ForEachPiece(piece.block, [&](int64_t offset, int64_t floats) {
      return file.WriteAt(offset, std::exchange(image, image + floats), floats * sizeof(float));
    });
  }
  StoreProgress& progress = stores_[piece.index];
  std::vector<int64_t> ids;
  std::vector<uint32_t> updates;
  std::vector<int64_t> idle;
  for (const RowStore::Entry& row : piece.rows) {
    ids.push_back(row.id);
    updates.push_back(row.updates);
    idle.push_back(progress.clock - row.written_at);
  }
  const ShardFileMap::Table& table = map.tables[progress.table];
  const ShardFileMap::Rows& place = progress.is_candidates ? table.candidates : table.rows;
  const int64_t first =
      std::exchange(progress.rows_written, progress.rows_written + std::ssize(ids));
  PARAMD_RETURN_IF_ERROR(WriteItems(file, place.ids, first, ids));
  PARAMD_RETURN_IF_ERROR(WriteItems(file, place.updates, first, updates));
  PARAMD_RETURN_IF_ERROR(WriteItems(file, *place.idle, first, idle));
  return WriteItems(file, place.images, first * place.image_floats, piece.images);
}

template <class Take>
absl::Status Snapshot::WriteNext(const File& file, const ShardFileMap& map, const Take& take) {
  for (bool was_copy = true; was_copy;) {
    Piece piece;
    {
      const absl::MutexLock lock(&mu_);
      if (ended_) return absl::UnavailableError("the job ended while it was being saved");
      ++pieces_written_;
      was_copy = !copies_.empty();
      if (was_copy) {
        piece = std::move(copies_.front());
        copies_.pop_front();
      } else {
        take(piece);
      }
    }
    PARAMD_RETURN_IF_ERROR(WritePiece(file, map, piece));
  }
  return absl::OkStatus();
}

absl::Status Snapshot::WriteAll(const File& file, const ShardFileMap& map) {
  for (int i = 0; i < std::ssize(tensors_); ++i) {
    const ShardFileMap::Tensor& place = map.tensors[i];
    PARAMD_RETURN_IF_ERROR(WriteItems(file, place.updates, 0, std::vector{tensors_[i].updates}));
    PARAMD_RETURN_IF_ERROR(WriteItems(file, place.norms, 0, tensors_[i].spanning_norm_states));
    for (bool more = true; more;) {
      PARAMD_RETURN_IF_ERROR(WriteNext(file, map, [&](Piece& piece) {
        more = tensors_[i].blocks_taken < model_->tensors[i]->block_count();
        if (more) TakeBlock(i, piece);
      }));
    }
  }
  absl::Status status;
  for (int i = 0; i < std::ssize(stores_); ++i) {
    for (size_t stripe = 0; stripe < kStripes && status.ok(); ++stripe) {
      // An entry may be newer than the snapshot, but then its slot is not due.
      const std::vector<RowStore::Entry> rows = stores_[i].store->List(stripe);
      ForEachBatch(*stores_[i].store, rows, [&](Entries batch) {
        status = WriteNext(file, map, [&](Piece& piece) { TakeRows(i, batch, piece); });
        return status.ok();
      });
    }
  }
  PARAMD_RETURN_IF_ERROR(status);
  // Rows that were removed are in no list, so their copies may still wait.
  return WriteNext(file, map, [](Piece& /*piece*/) {});
}

absl::StatusOr<v1::CheckpointFile> Snapshot::Write(const File& file) {
  std::string start;
  PARAMD_ASSIGN_OR_RETURN(const ShardFileMap map,
                          ShardFileMap::Plan(*model_, resources_.shard, counts_, start));
  // Filling the disk, even for a moment, would fail the logs on it too.
  if (const int64_t free = file.FreeDiskBytes(); map.bytes > free - kRoomForLogsBytes) {
    return Exhausted("No space left for %s: it takes %s, and its disk has %s free",
                     QuotePath(file.path()), FormatBytes(map.bytes), FormatBytes(free));
  }
  PARAMD_RETURN_IF_ERROR(file.WriteAt(0, start.data(), start.size()));
  progress_.emplace("writing " + QuotePath(file.path()), map.bytes);
  PARAMD_RETURN_IF_ERROR(WriteAll(file, map));
  End();

  v1::CheckpointFile written;
  PARAMD_ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  written.set_bytes(bytes);
  // Read back, since the pieces were not written in order.
  PARAMD_ASSIGN_OR_RETURN(*written.mutable_xxh64(), ChecksumOfFile(file));
  for (const ShardFileMap::Counts& counts : counts_) written.add_rows(counts.rows);
  return written;
}

}  // namespace paramd::server
