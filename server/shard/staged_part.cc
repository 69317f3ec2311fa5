#include "server/shard/staged_part.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"
#include "common/wire/compression.h"
#include "common/wire/error_detail.h"
#include "server/storage/row_budget.h"

namespace paramd::server {
namespace {

absl::StatusOr<double> ReadFactor(const char* name, bool present, double value) {
  if (!present) return 1.0;
  if (value >= kMinPushFactor && value <= kMaxPushFactor) return value;
  return Invalid("a push's %s must be in [%s, %s], but is %s", name, FormatNumber(kMinPushFactor),
                 FormatNumber(kMaxPushFactor), FormatNumber(value));
}

// Copies narrow elements as they are, and returns their largest magnitude, or NaN.
float CopyNarrow(ScatteredBytes& from, ElementType type, std::span<std::byte> to) {
  ScatteredBytes unchecked = from;
  from.CopyTo(to.data(), to.size());
  std::array<float, 2048> tile;
  float largest = 0;
  for (size_t left = to.size() / ElementBytes(type); left > 0;) {
    const size_t count = std::min(tile.size(), left);
    const float found = unchecked.Decode(type, {tile.data(), count});
    if (std::isnan(found)) return found;
    largest = std::max(largest, found);
    left -= count;
  }
  return largest;
}

std::vector<float> Decoded(ScatteredBytes data, ElementType type) {
  std::vector<float> values(data.size() / ElementBytes(type));
  data.Decode(type, values);
  return values;
}

}  // namespace

Task<absl::StatusOr<std::unique_ptr<StagedPart>>> StagedPart::Begin(
    const v1::WriteHeader& header, std::shared_ptr<const Model> model,
    const ShardResources& resources, const StagingGate::WaitOptions* wait) {
  std::unique_ptr<StagedPart> part(new StagedPart(std::move(model), resources));
  PARAMD_CO_RETURN_IF_ERROR(part->Declare(header));
  const int64_t bytes = part->DeclaredBytes() + LookupBytes(header.lookup());
  // A job that has been deleted or replaced must not be what refuses the write.
  if (const MemoryPool& memory = resources.memory;
      memory.has_announced_releases() && memory.slack_bytes() < bytes) {
    const Call call = wait != nullptr ? wait->call : Call(resources.executor);
    PARAMD_CO_RETURN_IF_ERROR(co_await memory.AwaitAnnouncedReleases(call));
  }
  PARAMD_CO_ASSIGN_OR_RETURN(part->pass_, co_await resources.staging.Enter(bytes, wait));
  if (resources.row_budget.has_disk() &&
      resources.memory.Shortfall(bytes, /*is_staged=*/true) > 0) {
    co_await resources.executor.SwitchTo(Lane::kRows);
    resources.row_budget.MakeRoom(bytes, /*is_staged=*/true);
  }
  PARAMD_CO_RETURN_IF_ERROR(part->TakeMemory());
  co_return part;
}

absl::StatusOr<std::unique_ptr<StagedPart>> StagedPart::FromLog(const v1::WriteHeader& header,
                                                                std::shared_ptr<const Model> model,
                                                                const ShardResources& resources) {
  std::unique_ptr<StagedPart> part(new StagedPart(std::move(model), resources));
  part->from_log_ = true;
  PARAMD_RETURN_IF_ERROR(part->Declare(header));
  resources.row_budget.MakeRoom(part->DeclaredBytes(), /*is_staged=*/true);
  PARAMD_RETURN_IF_ERROR(part->TakeMemory());
  return part;
}

absl::Status StagedPart::Declare(const v1::WriteHeader& header) {
  PARAMD_RETURN_IF_ERROR(ReadOptions(header));
  if (const int64_t ids = header.lookup().ids(); ids < 0 || ids > kMaxRowsPerWrite) {
    return Invalid("a write looks up 0 to %d ids on a shard, but declares %d", kMaxRowsPerWrite,
                   ids);
  }
  if (IsChange(assign_)) {
    PARAMD_RETURN_IF_ERROR(CheckChange(header, *model_));
    digest_ = MixText(digest_, assign_.SerializeAsString());
    // Their order pairs them with what the options say of each.
    for (const std::string& name : header.tensors()) digest_ = MixText(digest_, name);
  }
  PARAMD_RETURN_IF_ERROR(DeclareTensors(header));
  return DeclareRows(header);
}

absl::Status StagedPart::ReadOptions(const v1::WriteHeader& header) {
  const v1::PushOptions& push = header.push();
  assign_ = header.assign();
  is_push_ = !header.has_assign();
  initial_ = header.assign().initial();
  deletes_rows_ = header.assign().delete_rows();
  if (deletes_rows_ && (initial_ || !header.tensors().empty())) {
    return Invalid("a write that deletes rows cannot carry tensors or initial values");
  }
  if (push.skip() && !(header.tensors().empty() && header.row_counts().empty())) {
    return Invalid("a push that skips cannot carry a gradient");
  }
  if (initial_ && !header.assign().more() && !header.row_counts().empty()) {
    return Invalid("initial rows need `more`, and go before the last initial values");
  }
  if (push.bookmark().size() > kMaxBookmarkBytes) {
    return Invalid("a bookmark has at most %d bytes, but this one has %d", kMaxBookmarkBytes,
                   push.bookmark().size());
  }
  if (push.base_step() < 0) return Invalid("a step is at least 0, but got %d", push.base_step());
  PARAMD_ASSIGN_OR_RETURN(const double weight,
                          ReadFactor("weight", push.has_weight(), push.weight()));
  PARAMD_ASSIGN_OR_RETURN(loss_scale_,
                          ReadFactor("loss scale", push.has_loss_scale(), push.loss_scale()));
  scale_ = static_cast<float>(weight / loss_scale_);
  for (const uint64_t field :
       {header.id().worker_id(), static_cast<uint64_t>(header.id().sequence()),
        static_cast<uint64_t>(is_push_), static_cast<uint64_t>(initial_),
        static_cast<uint64_t>(deletes_rows_), static_cast<uint64_t>(push.skip()),
        std::bit_cast<uint64_t>(weight), std::bit_cast<uint64_t>(loss_scale_)}) {
    digest_ = Mix(digest_ ^ field);
  }
  return absl::OkStatus();
}

absl::Status StagedPart::DeclareTensors(const v1::WriteHeader& header) {
  for (const std::string& name : header.tensors()) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor, initial_ ? model_->layout.FindTensor(name)
                                                       : model_->FindReadyTensor(name));
    if (is_push_ && model_->layout.spec().tensors(tensor).buffer()) {
      return Invalid("%s is a buffer, which takes no gradient; assign it instead", Quote(name));
    }
    if (!dense_index_.emplace(tensor, dense_.size()).second) {
      return Invalid("the write names tensor %s twice", Quote(name));
    }
    // A sum, so that the order of the names does not count.
    digest_ += Mix(tensor);
    const int copies = CopiesSent(assign_, static_cast<int>(dense_.size()), tensor, *model_);
    dense_.push_back({.tensor = tensor, .copies = copies});
    const int64_t elements = model_->tensors[tensor]->geometry().local_elements * copies;
    dense_floats_ += kernels::PadToLine(elements);
    items_missing_ += elements;
  }
  return absl::OkStatus();
}

absl::Status StagedPart::DeclareRows(const v1::WriteHeader& header) {
  for (const auto& [name, count] : header.row_counts()) {
    PARAMD_ASSIGN_OR_RETURN(const int table, model_->layout.FindTable(name));
    if (count < 0 || count > kMaxRowsPerWrite - rows_) {
      return Invalid("a write carries 0 to %d rows to a shard, but declares %d for table %s",
                     kMaxRowsPerWrite, count, Quote(name));
    }
    rows_ += count;
    sparse_index_[table] = sparse_.size();
    sparse_.push_back({table, count});
    row_floats_ += kernels::PadToLine(count * RowWidth(table));
    items_missing_ += count;
  }
  return absl::OkStatus();
}

int64_t StagedPart::DeclaredBytes() const {
  return static_cast<int64_t>((dense_floats_ + row_floats_) * sizeof(float)) + IdBytes();
}

absl::Status StagedPart::TakeMemory() {
  MemoryPool& memory = resources_.memory;
  if (dense_floats_ > 0) {
    PARAMD_ASSIGN_OR_RETURN(
        dense_memory_,
        memory.Borrow(static_cast<int64_t>(dense_floats_ * sizeof(float)), "staging the write"));
    float* next = dense_memory_->floats();
    for (Dense& dense : dense_) {
      dense.values = next;
      next += kernels::PadToLine(model_->tensors[dense.tensor]->geometry().local_elements *
                                 dense.copies);
    }
  }
  row_memory_ = std::make_shared<RowMemory>();
  if (rows_ == 0) return absl::OkStatus();
  const std::string purpose = "staging " + Count(rows_, "row");
  const bool frees_more =
      deletes_rows_ || assign_.load_table().stage() == v1::TableLoad::STAGE_DROP;
  PARAMD_ASSIGN_OR_RETURN(row_memory_->ids, memory.Stage(IdBytes(), purpose, frees_more));
  for (Sparse& sparse : sparse_) sparse.ids.reserve(sparse.declared);
  if (row_floats_ == 0) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(
      row_memory_->values,
      memory.Borrow(static_cast<int64_t>(row_floats_ * sizeof(float)), purpose));
  float* next = row_memory_->values->floats();
  for (Sparse& sparse : sparse_) {
    sparse.values = next;
    next += kernels::PadToLine(sparse.declared * RowWidth(sparse.table));
  }
  return absl::OkStatus();
}

float StagedPart::limit() const {
  if (carries_state()) return std::numeric_limits<float>::max();
  return std::min(static_cast<float>(kMaxMagnitude * loss_scale_), largest_stored_);
}

absl::Status StagedPart::CopyIn(const ScatteredBytes& data, ElementType type, void* to,
                                Intake intake, Locate locate) const {
  const size_t widening = intake == Intake::kKeepNarrow ? 1 : sizeof(float) / ElementBytes(type);
  bool acceptable = true;
  ScatteredBytes from = data;
  resources_.backend.Upload(
      to, data.size() * widening, [&](size_t /*offset*/, std::span<std::byte> window) {
        const std::span floats(reinterpret_cast<float*>(window.data()),
                               window.size() / sizeof(float));
        const float largest = intake == Intake::kKeepNarrow ? CopyNarrow(from, type, window)
                                                            : from.Decode(type, floats, scale_);
        acceptable &= largest <= limit();
      });
  if (acceptable || from_log_ || intake == Intake::kUnchecked) return absl::OkStatus();
  return RefuseValue(data, type, locate);
}

absl::Status StagedPart::RefuseValue(const ScatteredBytes& data, ElementType type,
                                     Locate locate) const {
  const std::vector<float> values = Decoded(data, type);
  const auto bad = std::find_if(values.begin(), values.end(),
                                [&](float value) { return !(std::abs(value) <= limit()); });
  if (bad == values.end()) return Invalid("the data of %s changed while it was read", locate(0));
  const std::string value = std::isfinite(*bad) ? absl::StrFormat("%g", *bad) : FormatNumber(*bad);
  if (carries_state()) {
    return WithRefusedValue(Invalid("the optimizer state of %s is %s; it must be finite",
                                    locate(bad - values.begin()), value),
                            *bad);
  }
  const char* assigned = assign_.edit().merge() ? "old or new value" : "new value";
  return WithRefusedValue(
      Invalid("the %s of %s is %s; it must be finite and at most %g in magnitude",
              is_push_ ? "gradient" : assigned, locate(bad - values.begin()), value, limit()),
      *bad);
}

absl::Status StagedPart::Add(const v1::Tensor& piece, const MessageReader& message) {
  const ScatteredBytes data = message.DataOf(piece);
  const JobLayout& layout = model_->layout;
  PARAMD_ASSIGN_OR_RETURN(const int tensor, layout.FindTensor(piece.name()));
  const auto found = dense_index_.find(tensor);
  if (found == dense_index_.end()) {
    return Invalid("tensor %s is not in the write's header", Quote(piece.name()));
  }
  if (!piece.shape().empty()) {
    PARAMD_RETURN_IF_ERROR(
        layout.CheckShape(tensor, {piece.shape().data(), static_cast<size_t>(piece.shape_size())}));
  }
  Dense& dense = dense_[found->second];
  if (is_push_ && piece.type() == v1::DATA_TYPE_COMPRESSED) {
    std::vector<float> values;
    if (const absl::Status status = Decompress(data.ToString(), values); !status.ok()) {
      return Within(absl::StrFormat("the compressed data of tensor %s at offset %d",
                                    Quote(piece.name()), piece.offset()),
                    status);
    }
    return AddElements(tensor, dense, piece, ScatteredBytes(values), ElementType::kFloat32);
  }
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(piece.type()));
  return AddElements(tensor, dense, piece, data, type);
}

absl::Status StagedPart::AddElements(int tensor, Dense& dense, const v1::Tensor& piece,
                                     const ScatteredBytes& data, ElementType type) {
  const JobLayout& layout = model_->layout;
  if (type != ElementType::kFloat32 && !DtypeOf(layout.spec().tensors(tensor)).is_float32()) {
    return Invalid("buffer %s is not float32, so it travels as words", Quote(piece.name()));
  }
  const absl::StatusOr<int64_t> count = CountItems(data, ElementBytes(type), "elements");
  if (!count.ok()) return Within("tensor " + Quote(piece.name()), count.status());
  if (*count == 0) return absl::OkStatus();

  const BlockMap& blocks = layout.blocks(tensor);
  const int64_t elements = blocks.LocalElements(resources_.partition);
  const int64_t at = dense.filled < elements * dense.copies ? dense.filled % elements : elements;
  const int64_t room = blocks.RunLength(resources_.partition, at);
  const int64_t offset = blocks.GlobalOffset(resources_.partition, at);
  if (piece.offset() != offset || *count > room) {
    return Invalid("tensor %s has shape %s, and this shard expects %s, but got %s at offset %d",
                   Quote(piece.name()), FormatShape(ShapeOf(layout.spec().tensors(tensor))),
                   room == 0 ? "no more of it"
                             : absl::StrFormat("up to %d elements at offset %d", room, offset),
                   Count(*count, "element"), piece.offset());
  }
  if (std::exchange(dense.wire_type, type).value_or(type) != type) {
    return Invalid("the pieces of tensor %s have different data types", Quote(piece.name()));
  }

  if (assign_.has_load_state() && !from_log_) {
    const auto& state = assign_.load_state().tensors(static_cast<int>(&dense - dense_.data()));
    const auto slots =
        SlotsSent(model_->config.tensors[tensor].group, state.without_average(), *model_);
    PARAMD_RETURN_IF_ERROR(
        Within("tensor " + Quote(piece.name()),
               CheckSquares(slots.at(dense.filled / elements), Decoded(data, type))));
  }

  largest_stored_ = std::numeric_limits<float>::max();
  // A buffer may be a mask of infinities, and no rule computes with it.
  Intake intake = layout.spec().tensors(tensor).buffer() ? Intake::kUnchecked : Intake::kWiden;
  void* to = dense.values + dense.filled;
  if (is_push_ && type != ElementType::kFloat32 && !model_->SumsPushes() &&
      resources_.backend.traits().reads_narrow_gradients) {
    intake = Intake::kKeepNarrow;
    dense.format =
        type == ElementType::kBfloat16 ? kernels::Format::kBfloat16 : kernels::Format::kFloat16;
    dense.scale = scale_;
    to = reinterpret_cast<uint16_t*>(dense.values) + dense.filled;
  }
  dense.filled += *count;
  items_missing_ -= *count;
  return CopyIn(data, type, to, intake, [&](int64_t index) {
    return absl::StrFormat("tensor %s at element %d", Quote(piece.name()), offset + index);
  });
}

absl::Status StagedPart::AddCounts(const v1::Rows& piece, Sparse& sparse) const {
  if (piece.updates().size() != piece.ids().size() || piece.idle().size() != piece.ids().size()) {
    return Invalid("the state of table %s needs 'updates' and 'idle' for each id",
                   Quote(piece.table()));
  }
  for (int64_t i = 0; i < std::ssize(piece.ids()) / int64_t{sizeof(int64_t)}; ++i) {
    const int64_t updates = IdAt(piece.updates(), i);
    const int64_t idle = IdAt(piece.idle(), i);
    if (updates < 0 || updates > kMaxRowUpdates || idle < 0 || idle > kMaxLoadedCount) {
      return Invalid(
          "id %d of table %s has %d updates and %d idle steps; they must be in [0, 2^32) and [0, "
          "2^52]",
          IdAt(piece.ids(), i), Quote(piece.table()), updates, idle);
    }
    sparse.updates.push_back(static_cast<uint32_t>(updates));
    sparse.idle.push_back(idle);
  }
  return absl::OkStatus();
}

absl::Status StagedPart::CheckRowSlots(int table, const ScatteredBytes& data,
                                       ElementType type) const {
  const auto slots = SlotsSent(model_->config.tables[table].group,
                               assign_.load_table().without_average(), *model_);
  const std::vector<float> values = Decoded(data, type);
  for (std::span<const float> rest = values; !rest.empty();) {
    for (const v1::StateSchema::Slot& slot : slots) {
      const size_t width = slot.per_row() ? 1 : model_->tables[table]->dim();
      PARAMD_RETURN_IF_ERROR(CheckSquares(slot, rest.first(width)));
      rest = rest.subspan(width);
    }
  }
  return absl::OkStatus();
}

absl::Status StagedPart::Add(const v1::Rows& piece, const MessageReader& message) {
  const ScatteredBytes data = message.DataOf(piece);
  PARAMD_ASSIGN_OR_RETURN(const int table, model_->layout.FindTable(piece.table()));
  const auto found = sparse_index_.find(table);
  if (found == sparse_index_.end()) {
    return Invalid("table %s is not in the write's header", Quote(piece.table()));
  }
  Sparse& sparse = sparse_[found->second];
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(piece.type()));
  PARAMD_ASSIGN_OR_RETURN(const int64_t count,
                          model_->CheckIds(table, piece, resources_.partition));
  if (count > sparse.declared - std::ssize(sparse.ids)) {
    return Invalid("table %s got more than the %s that the header declares", Quote(piece.table()),
                   Count(sparse.declared, "row"));
  }
  if (deletes_rows_ && !data.empty()) {
    return Invalid("rows to delete carry only ids, but those of table %s have data",
                   Quote(piece.table()));
  }
  const int64_t dim = RowWidth(table);
  if (const size_t bytes = count * dim * ElementBytes(type); data.size() != bytes) {
    return Invalid("table %s has rows of width %d, so %s need %d bytes of data, but got %d",
                   Quote(piece.table()), dim, Count(count, "id"), bytes, data.size());
  }
  if (count == 0) return absl::OkStatus();
  if (carries_state() && !from_log_) {
    PARAMD_RETURN_IF_ERROR(
        Within("table " + Quote(piece.table()), CheckRowSlots(table, data, type)));
  }
  if (RowsHaveCounts(assign_)) PARAMD_RETURN_IF_ERROR(AddCounts(piece, sparse));
  items_missing_ -= count;
  const size_t filled = sparse.ids.size();
  sparse.ids.resize(filled + count);
  std::memcpy(&sparse.ids[filled], piece.ids().data(), piece.ids().size());
  if (dim == 0) return absl::OkStatus();
  if (!is_push_) largest_stored_ = model_->tables[table]->format().largest();
  return CopyIn(data, type, sparse.values + filled * dim, Intake::kWiden, [&](int64_t index) {
    return absl::StrFormat("table %s at id %d, column %d", Quote(piece.table()),
                           IdAt(piece.ids(), index / dim), index % dim);
  });
}

absl::Status StagedPart::Add(const google::protobuf::RepeatedPtrField<v1::Tensor>& dense,
                             const google::protobuf::RepeatedPtrField<v1::Rows>& sparse,
                             const MessageReader& message) {
  for (const v1::Tensor& piece : dense) PARAMD_RETURN_IF_ERROR(Add(piece, message));
  for (const v1::Rows& piece : sparse) PARAMD_RETURN_IF_ERROR(Add(piece, message));
  return absl::OkStatus();
}

absl::Status StagedPart::ReserveRows(Sparse& sparse) {
  const RowTable& table = *model_->tables[sparse.table];
  if (is_push_) {
    PARAMD_ASSIGN_OR_RETURN(row_memory_->new_rows.emplace_back(),
                            table.ReserveUpdate(sparse.ids, sparse.values, sparse.gradients));
    return absl::OkStatus();
  }
  if (IsChange(assign_)) {
    std::vector<int64_t> sorted = sparse.ids;
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
      return Invalid("an edit or a load has id %d of table %s twice", *twice, Quote(table.name()));
    }
  }
  const v1::TableLoad::Stage stage = assign_.load_table().stage();
  RowTable::Use use = RowTable::Use::kWrite;
  if (deletes_rows_ || stage == v1::TableLoad::STAGE_DROP) use = RowTable::Use::kDelete;
  if (stage == v1::TableLoad::STAGE_CANDIDATES) use = RowTable::Use::kSetCandidates;
  PARAMD_ASSIGN_OR_RETURN(row_memory_->new_rows.emplace_back(), table.Reserve(sparse.ids, use));
  return absl::OkStatus();
}

absl::Status StagedPart::Finish() {
  const v1::JobSpec& spec = model_->layout.spec();
  for (const Dense& dense : dense_) {
    const int64_t expected =
        model_->tensors[dense.tensor]->geometry().local_elements * dense.copies;
    if (dense.filled == expected) continue;
    const v1::TensorSpec& tensor = spec.tensors(dense.tensor);
    return Invalid("the write is incomplete: tensor %s of shape %s got %d of its %s on this shard",
                   Quote(tensor.name()), FormatShape(ShapeOf(tensor)), dense.filled,
                   Count(expected, "element"));
  }
  for (Sparse& sparse : sparse_) {
    if (std::ssize(sparse.ids) != sparse.declared) {
      return Invalid("the write is incomplete: table %s got %d of the %s that the header declares",
                     Quote(spec.tables(sparse.table).name()), sparse.ids.size(),
                     Count(sparse.declared, "row"));
    }
    PARAMD_RETURN_IF_ERROR(ReserveRows(sparse));
  }
  model_.reset();
  return absl::OkStatus();
}

}  // namespace paramd::server
