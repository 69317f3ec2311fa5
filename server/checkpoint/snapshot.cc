#include "server/checkpoint/snapshot.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"

namespace paramd::server {
namespace {

constexpr int64_t kBytesPerFloat = sizeof(float);
// Its id, its count of updates and its time.
constexpr int64_t kBytesBesideRow = 20;

int64_t BytesPerRow(const RowFormat& format, RowView view) {
  return static_cast<int64_t>(format.Floats(view)) * kBytesPerFloat + kBytesBesideRow;
}

}  // namespace

int64_t Snapshot::Piece::bytes() const {
  return std::ssize(rows.values) * kBytesPerFloat +
         (std::ssize(rows.ids) + std::ssize(deleted)) * kBytesBesideRow;
}

bool Snapshot::CanTellChanges(const Model& model, const ChangeCursor& since, RowView view) {
  if (since.origin != model.clock_origin || since.clocks.size() > model.tables.size()) return false;
  for (size_t i = 0; i < since.clocks.size(); ++i) {
    const RowTable& table = *model.tables[i];
    const auto reaches = [&](TieredRows& rows) { return rows.journal().floor() <= since.position; };
    const int64_t steps = table.clock() - since.clocks[i];
    if (steps < 0 || steps >= kMaxIdleSteps || !reaches(*table.rows())) return false;
    if (view == RowView::kImage && table.candidates() != nullptr && !reaches(*table.candidates()))
      return false;
  }
  return true;
}

Snapshot::Snapshot(const std::shared_ptr<const Model>& model, const ShardResources& resources,
                   const Options& options)
    : model_(options.only != nullptr ? model->Only(*options.only) : model),
      resources_(resources),
      view_(options.view),
      has_only_changes_(options.since != nullptr),
      blocks_taken_(model_->tensors.size()) {
  for (int i = 0; i < std::ssize(model_->tensors); ++i) {
    AddTensor(i, options);
    if (!tensors_.back().is_included) continue;
    tensor_places_[model->layout.FindTensor(model_->layout.spec().tensors(i).name()).value()] = i;
  }
  for (int i = 0; i < std::ssize(model_->tables); ++i) {
    const RowTable& table = *model_->tables[i];
    const int index = model->layout.FindTable(table.name()).value();
    table_places_[index] = i;
    std::optional<RowCapture::Since> since;
    if (options.since != nullptr && index < std::ssize(options.since->clocks)) {
      since = {options.since->position, options.since->clocks[index]};
    }
    first_stores_.push_back(static_cast<int>(stores_.size()));
    AddStore(i, /*is_candidates=*/false, since, options);
    if (view_ == RowView::kImage && table.candidates() != nullptr)
      AddStore(i, /*is_candidates=*/true, since, options);
  }
  first_stores_.push_back(static_cast<int>(stores_.size()));
}

void Snapshot::AddTensor(int index, const Options& options) {
  DenseTensor& tensor = *model_->tensors[index];
  const bool is_image = view_ == RowView::kImage;
  const bool is_included =
      (is_image || tensor.has_values()) &&
      (options.since == nullptr || tensor.changed_at() > options.since->position);
  tensors_.push_back({is_included, tensor.updates(), tensor.spanning_norm_states()});
  const DenseTensor::Geometry& geometry = tensor.geometry();
  const int64_t bytes =
      is_image ? geometry.MemoryBytes() : geometry.local_elements * kBytesPerFloat;
  whole_bytes_ += bytes;
  if (is_included) known_bytes_ += bytes;
}

void Snapshot::AddStore(int table, bool is_candidates, std::optional<RowCapture::Since> since,
                        const Options& options) {
  const RowTable& owner = *model_->tables[table];
  const std::shared_ptr<TieredRows>& rows = is_candidates ? owner.candidates() : owner.rows();
  Store& store = stores_.emplace_back(
      Store{std::make_unique<RowCapture>(rows, since, view_), table, is_candidates});
  if (options.has_journals) store.journal = rows->journal().After(since ? since->position : 0);
  const RowCapture& capture = *store.rows;
  const int64_t row_bytes = BytesPerRow(capture.format(), view_);
  whole_bytes_ += capture.table_size() * row_bytes;
  known_bytes_ += (capture.hot_size() + capture.cold_size().value_or(0)) * row_bytes +
                  capture.journaled_size() * kBytesBesideRow;
}

std::optional<std::vector<int64_t>> Snapshot::CountRows() const {
  std::vector<int64_t> rows;
  for (const Store& store : stores_) {
    const std::optional<int64_t> cold = store.rows->cold_size();
    if (!cold) return std::nullopt;
    rows.push_back(store.rows->hot_size() + *cold);
  }
  return rows;
}

void Snapshot::Abort() {
  ended_ = true;
  writer_moved_.NotifyAll();
}

void Snapshot::End() {
  Abort();
  const absl::MutexLock lock(&mu_);
  copies_.clear();
  for (const Store& store : stores_) store.rows->Release();
}

int64_t Snapshot::BlockFloats(int tensor, int64_t block) const {
  const DenseTensor& stored = *model_->tensors[tensor];
  return view_ == RowView::kImage ? stored.ImageFloats(block) : stored.BlockSize(block);
}

bool Snapshot::HasBlocksDue(int tensor) const {
  return tensors_[tensor].is_included &&
         blocks_taken_[tensor] < model_->tensors[tensor]->block_count();
}

void Snapshot::TakeBlock(int tensor, Piece& piece) {
  const DenseTensor& stored = *model_->tensors[tensor];
  piece.index = tensor;
  piece.block = blocks_taken_[tensor]++;
  std::vector<float>& floats = piece.rows.values;
  floats.resize(BlockFloats(tensor, piece.block));
  if (view_ == RowView::kImage) return stored.SaveBlock(piece.block, floats.data());
  stored.Read(piece.block, view_ == RowView::kAverage, ElementType::kFloat32, floats.data());
}

Task<bool> Snapshot::KeepCopy(int64_t bytes, absl::FunctionRef<bool()> is_needed, Take take) {
  bool is_kept = false;
  const auto is_settled = [&] {
    const absl::MutexLock lock(&mu_);
    if (ended_ || !is_needed()) return true;
    std::optional<MemoryPool::Reservation> memory = resources_.memory.TryCopy(bytes);
    is_kept = memory.has_value();
    if (is_kept) take(copies_.emplace_back(Copy{.reservation = *std::move(memory)}).piece);
    return is_kept;
  };
  const Call endless = Call(resources_.executor).In(Lane::kApply);
  (co_await endless.Await(writer_moved_, is_settled, [] { return ""; })).IgnoreError();
  co_return is_kept;
}

Task<> Snapshot::PreserveTensor(int index) {
  if (!tensor_places_.contains(index)) co_return;
  const int tensor = tensor_places_.at(index);
  const auto is_needed = [&] {
    mu_.AssertHeld();
    return HasBlocksDue(tensor);
  };
  const auto take = [&](Piece& piece) {
    mu_.AssertHeld();
    TakeBlock(tensor, piece);
  };
  // A block at a time, so that the writer gets on meanwhile.
  for (bool more = model_->tensors[tensor]->block_count() > 0; more;) {
    more = co_await KeepCopy(BlockFloats(tensor, 0) * kBytesPerFloat, is_needed, take);
  }
}

Task<> Snapshot::PreserveRows(int index, const StripedIds& ids) {
  if (!table_places_.contains(index)) co_return;
  const int table = table_places_.at(index);
  for (int store = first_stores_[table]; store < first_stores_[table + 1]; ++store) {
    co_await PreserveStore(store, ids);
  }
}

Task<> Snapshot::PreserveStore(int store, const StripedIds& ids) {
  RowCapture& capture = *stores_[store].rows;
  const std::vector<int64_t> due = capture.FindDue(ids);
  std::span<const int64_t> batch;
  bool is_first_look = false;
  const auto is_needed = [&] {
    return std::exchange(is_first_look, false) || !capture.FindDue(StripedIds(batch)).empty();
  };
  const auto take = [&](Piece& piece) {
    piece.index = store;
    piece.rows = capture.Take(batch);
  };
  for (size_t at = 0; at < due.size() && !ended_; at += batch.size()) {
    batch =
        std::span(due).subspan(at, std::min(capture.format().RowsPerBatch(view_), due.size() - at));
    is_first_look = true;
    co_await KeepCopy(std::ssize(batch) * BytesPerRow(capture.format(), view_), is_needed, take);
  }
}

absl::Status Snapshot::CheckGoesOn() const {
  return ended_ ? absl::UnavailableError("the job ended while it was being saved")
                : absl::OkStatus();
}

Task<absl::Status> Snapshot::DrainMemory(Take take, Sink sink, BulkWork& work) {
  while (true) {
    Copy next;
    bool is_copy = false;
    {
      const absl::MutexLock lock(&mu_);
      PARAMD_CO_RETURN_IF_ERROR(CheckGoesOn());
      is_copy = !copies_.empty();
      if (is_copy) {
        next = std::move(copies_.front());
        copies_.pop_front();
      } else {
        take(next.piece);
      }
    }
    writer_moved_.NotifyAll();
    const int64_t bytes = next.piece.bytes();
    if (bytes == 0 && !is_copy) co_return absl::OkStatus();
    if (bytes > 0) PARAMD_CO_RETURN_IF_ERROR(sink(next.piece));
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(bytes));
  }
}

Task<absl::Status> Snapshot::DrainDisk(int store, Sink sink, BulkWork& work) {
  for (RowCapture& capture = *stores_[store].rows; capture.has_more_cold();) {
    PARAMD_CO_RETURN_IF_ERROR(CheckGoesOn());
    Piece piece{store};
    PARAMD_CO_ASSIGN_OR_RETURN(piece.rows, capture.NextCold(piece.deleted));
    const int64_t bytes = piece.bytes();
    if (bytes > 0) PARAMD_CO_RETURN_IF_ERROR(sink(piece));
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(bytes));
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Snapshot::Drain(Sink sink, BulkWork& work) {
  int tensor = 0;
  int store = 0;
  const auto take = [&](Piece& piece) {
    mu_.AssertHeld();
    for (; tensor < std::ssize(tensors_); ++tensor) {
      if (HasBlocksDue(tensor)) return TakeBlock(tensor, piece);
    }
    for (; store < std::ssize(stores_); ++store) {
      piece.index = store;
      piece.rows = stores_[store].rows->TakeNext();
      if (piece.rows.size() > 0) return;
    }
  };
  // Memory first, since steps may wait for it, and its rows cannot go to disk meanwhile.
  PARAMD_CO_RETURN_IF_ERROR(co_await DrainMemory(take, sink, work));
  has_all_from_memory_ = true;
  for (int i = 0; i < std::ssize(stores_); ++i)
    PARAMD_CO_RETURN_IF_ERROR(co_await DrainDisk(i, sink, work));
  co_return absl::OkStatus();
}

}  // namespace paramd::server
