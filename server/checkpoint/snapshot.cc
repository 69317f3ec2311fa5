#include "server/checkpoint/snapshot.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/base/checksum.h"

namespace paramd::server {
namespace {

constexpr int64_t kRoomForLogsBytes = int64_t{128} << 10;

// About a chunk's worth of rows from `at` on.
std::span<const RowStore::Entry> BatchAt(const RowStore& store,
                                         std::span<const RowStore::Entry> rows, size_t at) {
  const size_t most = kChunkBytes / (store.image_floats() * sizeof(float) + sizeof(rows[0])) + 1;
  return rows.subspan(at, std::min(most, rows.size() - at));
}

template <class Item>
absl::Status WriteItems(const OpenFile& file, int64_t array, int64_t first,
                        const std::vector<Item>& items) {
  return file.WriteAt(array + first * int64_t{sizeof(Item)}, items.data(),
                      items.size() * sizeof(Item));
}

}  // namespace

Snapshot::Snapshot(const std::shared_ptr<const Model>& model, const ShardResources& resources,
                   const v1::Names* only)
    : model_(only != nullptr ? model->Only(*only) : model),
      resources_(resources),
      blocks_taken_(model_->tensors.size()) {
  for (int i = 0; i < std::ssize(model_->tensors); ++i) {
    DenseTensor& tensor = *model_->tensors[i];
    tensor_places_[model->layout.FindTensor(model_->layout.spec().tensors(i).name()).value()] = i;
    tensors_.push_back({tensor.updates(), tensor.spanning_norm_states()});
  }
  std::vector<std::vector<bool>> taken;
  for (int i = 0; i < std::ssize(model_->tables); ++i) {
    const RowTable& table = *model_->tables[i];
    table_places_[model->layout.FindTable(table.name()).value()] = i;
    const auto add = [&](const RowStore* store) -> int64_t {
      if (store == nullptr) return 0;
      stores_.push_back({store, i, store != &table.rows(), table.clock()});
      taken.push_back(store->slots().WhichAreFree());
      return store->size();
    };
    first_stores_.push_back(static_cast<int>(stores_.size()));
    counts_.push_back({add(&table.rows()), add(table.candidates())});
  }
  first_stores_.push_back(static_cast<int>(stores_.size()));
  slots_taken_ = std::move(taken);
}

void Snapshot::Abort() {
  ended_ = true;
  writer_moved_.NotifyAll();
}

void Snapshot::End() {
  Abort();
  const absl::MutexLock lock(&mu_);
  copies_.clear();
}

bool Snapshot::HasBlocksDue(int tensor) const {
  return blocks_taken_[tensor] < model_->tensors[tensor]->block_count();
}

bool Snapshot::IsDue(int store, const RowStore::Entry& row) const {
  return row.slot < slots_taken_[store].size() && !slots_taken_[store][row.slot];
}

void Snapshot::TakeBlock(int tensor, Piece& piece) {
  piece.index = tensor;
  piece.block = blocks_taken_[tensor]++;
  piece.images.resize(model_->tensors[tensor]->ImageFloats(piece.block));
  model_->tensors[tensor]->SaveBlock(piece.block, piece.images.data());
}

void Snapshot::TakeRows(int store, Entries rows, Piece& piece) {
  piece.index = store;
  for (const RowStore::Entry& row : rows) {
    if (!IsDue(store, row)) continue;
    slots_taken_[store][row.slot] = true;
    piece.rows.push_back(row);
  }
  const RowStore& stored = *stores_[store].rows;
  piece.images.resize(piece.rows.size() * stored.image_floats());
  stored.Save(piece.rows, piece.images.data());
}

Task<bool> Snapshot::KeepCopy(int64_t floats, absl::FunctionRef<bool()> is_needed, Take take) {
  bool is_kept = false;
  const auto is_settled = [&] {
    const absl::MutexLock lock(&mu_);
    if (ended_ || !is_needed()) return true;
    std::optional<MemoryPool::Reservation> memory =
        resources_.memory.TryCopy(floats * ShardFileMap::kFloatBytes);
    is_kept = memory.has_value();
    if (is_kept) take(copies_.emplace_back(Piece{.reservation = *std::move(memory)}));
    return is_kept;
  };
  const Call endless = Call(resources_.executor).In(Lane::kApply);
  (co_await endless.Await(writer_moved_, is_settled, [] { return ""; })).IgnoreError();
  co_return is_kept;
}

Task<> Snapshot::PreserveTensor(int index) {
  if (!tensor_places_.contains(index)) co_return;
  const int tensor = tensor_places_.at(index);
  const DenseTensor& stored = *model_->tensors[tensor];
  const auto is_needed = [&] {
    mu_.AssertHeld();
    return HasBlocksDue(tensor);
  };
  const auto take = [&](Piece& piece) {
    mu_.AssertHeld();
    TakeBlock(tensor, piece);
  };
  // A block at a time, so that the writer gets on meanwhile.
  for (bool more = stored.block_count() > 0; more;) {
    more = co_await KeepCopy(stored.ImageFloats(0), is_needed, take);
  }
}

Task<> Snapshot::PreserveRows(int index, std::span<const int64_t> ids) {
  if (!table_places_.contains(index)) co_return;
  const int table = table_places_.at(index);
  for (int store = first_stores_[table]; store < first_stores_[table + 1]; ++store) {
    co_await PreserveStore(store, ids);
  }
}

Task<> Snapshot::PreserveStore(int store, std::span<const int64_t> ids) {
  const RowStore& stored = *stores_[store].rows;
  std::vector<RowStore::Entry> rows;
  {
    const std::vector<RowStore::Entry> found = stored.Find(ids);
    const absl::MutexLock lock(&mu_);
    for (const RowStore::Entry& row : found) {
      if (IsDue(store, row)) rows.push_back(row);
    }
  }
  Entries batch;
  const auto is_needed = [&] {
    mu_.AssertHeld();
    for (const RowStore::Entry& row : batch) {
      if (IsDue(store, row)) return true;
    }
    return false;
  };
  const auto take = [&](Piece& piece) {
    mu_.AssertHeld();
    TakeRows(store, batch, piece);
  };
  const size_t row_floats = stored.image_floats() + sizeof(RowStore::Entry) / sizeof(float);
  for (size_t at = 0; at < rows.size() && !ended_; at += batch.size()) {
    batch = BatchAt(stored, rows, at);
    co_await KeepCopy(static_cast<int64_t>(batch.size() * row_floats), is_needed, take);
  }
}

absl::Status Snapshot::WritePiece(const Piece& piece, Output& out) const {
  if (piece.images.empty() && piece.rows.empty()) return absl::OkStatus();
  if (piece.block >= 0) {
    const float* image = piece.images.data();
    for (const ShardFileMap::Run& run : out.map.tensors[piece.index].RunsOf(piece.block)) {
      PARAMD_RETURN_IF_ERROR(out.file.WriteAt(run.offset, image, run.floats * sizeof(float)));
      image += run.floats;
    }
    return absl::OkStatus();
  }
  const Store& store = stores_[piece.index];
  std::vector<int64_t> ids;
  std::vector<uint32_t> updates;
  std::vector<int64_t> idle;
  for (const RowStore::Entry& row : piece.rows) {
    ids.push_back(row.id);
    updates.push_back(row.updates);
    idle.push_back(store.clock - row.written_at);
  }
  const ShardFileMap::Table& table = out.map.tables[store.table];
  const ShardFileMap::Rows& place = store.is_candidates ? table.candidates : table.rows;
  const int64_t first = out.rows_written[piece.index];
  out.rows_written[piece.index] += std::ssize(ids);
  PARAMD_RETURN_IF_ERROR(WriteItems(out.file, place.ids, first, ids));
  PARAMD_RETURN_IF_ERROR(WriteItems(out.file, place.updates, first, updates));
  PARAMD_RETURN_IF_ERROR(WriteItems(out.file, *place.idle, first, idle));
  return WriteItems(out.file, place.images, first * place.image_floats, piece.images);
}

Task<absl::Status> Snapshot::WriteNext(Take take, Output& out) {
  for (bool was_copy = true; was_copy;) {
    Piece piece;
    {
      const absl::MutexLock lock(&mu_);
      if (ended_) co_return absl::UnavailableError("the job ended while it was being saved");
      was_copy = !copies_.empty();
      if (was_copy) {
        piece = std::move(copies_.front());
        copies_.pop_front();
      } else {
        take(piece);
      }
    }
    writer_moved_.NotifyAll();
    PARAMD_CO_RETURN_IF_ERROR(WritePiece(piece, out));
    PARAMD_CO_RETURN_IF_ERROR(
        co_await out.work.Advance(std::ssize(piece.images) * ShardFileMap::kFloatBytes));
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Snapshot::WriteTensor(int tensor, Output& out) {
  const ShardFileMap::Tensor& place = out.map.tensors[tensor];
  const TensorExtras& extras = tensors_[tensor];
  PARAMD_CO_RETURN_IF_ERROR(
      out.file.WriteAt(place.updates, &extras.updates, sizeof(extras.updates)));
  PARAMD_CO_RETURN_IF_ERROR(WriteItems(out.file, place.norms, 0, extras.spanning_norm_states));
  bool more = true;
  const auto take = [&](Piece& piece) {
    mu_.AssertHeld();
    more = HasBlocksDue(tensor);
    if (more) TakeBlock(tensor, piece);
  };
  while (more) PARAMD_CO_RETURN_IF_ERROR(co_await WriteNext(take, out));
  co_return absl::OkStatus();
}

Task<absl::Status> Snapshot::WriteStore(int store, Output& out) {
  const RowStore& stored = *stores_[store].rows;
  Entries batch;
  const auto take = [&](Piece& piece) {
    mu_.AssertHeld();
    TakeRows(store, batch, piece);
  };
  for (size_t stripe = 0; stripe < kStripes; ++stripe) {
    // An entry may be newer than the snapshot, but then its slot is not due.
    const std::vector<RowStore::Entry> rows = stored.List(stripe);
    for (size_t at = 0; at < rows.size(); at += batch.size()) {
      batch = BatchAt(stored, rows, at);
      PARAMD_CO_RETURN_IF_ERROR(co_await WriteNext(take, out));
    }
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<v1::CheckpointFile>> Snapshot::Write(const OpenFile& file, BulkWork& work) {
  std::string start;
  PARAMD_CO_ASSIGN_OR_RETURN(const ShardFileMap map,
                             ShardFileMap::Plan(*model_, resources_.partition, counts_, start));
  // Filling the disk, even for a moment, would fail the logs on it too.
  if (const int64_t free = file.FreeDiskBytes(); map.bytes > free - kRoomForLogsBytes) {
    co_return Exhausted("No space left for %s: it takes %s, and its disk has %s free",
                        QuotePath(file.path()), FormatBytes(map.bytes), FormatBytes(free));
  }
  PARAMD_CO_RETURN_IF_ERROR(file.WriteAt(0, start.data(), start.size()));
  work.Begin("writing " + QuotePath(file.path()), map.bytes);
  Output out{file, map, work, std::vector<int64_t>(stores_.size())};
  for (int i = 0; i < std::ssize(tensors_); ++i)
    PARAMD_CO_RETURN_IF_ERROR(co_await WriteTensor(i, out));
  for (int i = 0; i < std::ssize(stores_); ++i)
    PARAMD_CO_RETURN_IF_ERROR(co_await WriteStore(i, out));
  // Rows that were removed are in no list, so their copies may still wait.
  const auto nothing = [](Piece& /*piece*/) {};
  PARAMD_CO_RETURN_IF_ERROR(co_await WriteNext(nothing, out));
  End();

  v1::CheckpointFile written;
  PARAMD_CO_ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  written.set_bytes(bytes);
  // Read back, since the pieces were not written in order.
  work.Begin("checking " + QuotePath(file.path()), bytes);
  PARAMD_CO_ASSIGN_OR_RETURN(*written.mutable_xxh64(),
                             co_await ChecksumOfFile(file, work, nullptr));
  for (const ShardFileMap::Counts& counts : counts_) written.add_rows(counts.rows);
  co_return written;
}

}  // namespace paramd::server
