#include "server/step/staged_part.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "proto/chunk_codec.h"
#include "proto/hash.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {
namespace {

absl::StatusOr<double> ReadFactor(const char* name, bool present, double value) {
  if (!present) return 1.0;
  if (value >= kMinPushFactor && value <= kMaxPushFactor) return value;
  return Invalid("a push's %s must be in [%s, %s], but is %s", name, FormatNumber(kMinPushFactor),
                 FormatNumber(kMaxPushFactor), FormatNumber(value));
}

}  // namespace

absl::StatusOr<std::unique_ptr<StagedPart>> StagedPart::Begin(const v1::WriteHeader& header,
                                                              std::shared_ptr<const Model> model,
                                                              const ShardResources& resources) {
  std::unique_ptr<StagedPart> part(new StagedPart(std::move(model), resources));
  PARAMD_RETURN_IF_ERROR(part->ReadOptions(header));
  PARAMD_RETURN_IF_ERROR(part->DeclareTensors(header));
  PARAMD_RETURN_IF_ERROR(part->DeclareRows(header));
  return part;
}

absl::Status StagedPart::ReadOptions(const v1::WriteHeader& header) {
  const v1::PushOptions& push = header.push();
  is_push_ = !header.has_assign();
  initial_ = header.assign().initial();
  if (push.skip() && !(header.tensors().empty() && header.row_counts().empty())) {
    return Invalid("a push that skips cannot carry a gradient");
  }
  if (initial_ && !header.row_counts().empty()) {
    return Invalid("initial values are for dense tensors; assign rows apart from them");
  }
  PARAMD_ASSIGN_OR_RETURN(const double weight,
                          ReadFactor("weight", push.has_weight(), push.weight()));
  PARAMD_ASSIGN_OR_RETURN(loss_scale_,
                          ReadFactor("loss scale", push.has_loss_scale(), push.loss_scale()));
  scale_ = static_cast<float>(weight / loss_scale_);
  for (const uint64_t field :
       {header.id().worker_id(), static_cast<uint64_t>(header.id().sequence()),
        static_cast<uint64_t>(is_push_), static_cast<uint64_t>(initial_),
        static_cast<uint64_t>(push.skip()), std::bit_cast<uint64_t>(weight),
        std::bit_cast<uint64_t>(loss_scale_)}) {
    digest_ = Mix(digest_ ^ field);
  }
  return absl::OkStatus();
}

absl::Status StagedPart::DeclareTensors(const v1::WriteHeader& header) {
  std::vector<size_t> offsets;
  size_t floats = 0;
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
    dense_.push_back({tensor, nullptr});
    offsets.push_back(floats);
    floats += PadToLine(model_->tensors[tensor]->geometry().local_elements);
  }
  if (floats == 0) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(
      dense_memory_,
      resources_.memory.Borrow(static_cast<int64_t>(floats * sizeof(float)), "staging the write"));
  for (size_t i = 0; i < dense_.size(); ++i)
    dense_[i].values = dense_memory_->floats() + offsets[i];
  return absl::OkStatus();
}

absl::Status StagedPart::DeclareRows(const v1::WriteHeader& header) {
  constexpr size_t kFloatsPerId = sizeof(int64_t) / sizeof(float);
  std::vector<std::pair<int, size_t>> counts;
  int64_t rows = 0;
  size_t floats = 0;
  for (const auto& [name, count] : header.row_counts()) {
    PARAMD_ASSIGN_OR_RETURN(const int table, model_->layout.FindTable(name));
    if (count < 0 || count > kMaxRowsPerWrite - rows) {
      return Invalid("a write carries 0 to %d rows to a shard, but declares %d for table %s",
                     kMaxRowsPerWrite, count, Quote(name));
    }
    rows += count;
    counts.emplace_back(table, count);
    floats += PadToLine(count * kFloatsPerId) + PadToLine(count * model_->tables[table]->dim());
  }
  row_memory_ = std::make_shared<RowMemory>();
  float* next = nullptr;
  if (floats > 0) {
    PARAMD_ASSIGN_OR_RETURN(
        row_memory_->pages,
        resources_.memory.Borrow(static_cast<int64_t>(floats * sizeof(float)), "staging the rows"));
    next = row_memory_->pages->floats();
  }
  for (const auto& [table, count] : counts) {
    float* const values = next + PadToLine(count * kFloatsPerId);
    sparse_index_[table] = sparse_.size();
    sparse_.push_back({table, {reinterpret_cast<int64_t*>(next), count}, values});
    next = values + PadToLine(count * model_->tables[table]->dim());
  }
  return absl::OkStatus();
}

template <class Locate>
absl::Status StagedPart::CopyIn(const char* from, ElementType type, std::span<float> to,
                                Locate locate) const {
  const auto limit = static_cast<float>(kMaxMagnitude * loss_scale_);
  if (DecodeElements(from, type, to, scale_) <= limit) return absl::OkStatus();
  DecodeElements(from, type, to);
  const auto bad =
      std::find_if(to.begin(), to.end(), [&](float value) { return !(std::abs(value) <= limit); });
  const std::string value = std::isfinite(*bad) ? absl::StrFormat("%g", *bad) : FormatNumber(*bad);
  return Invalid("the %s of %s is %s; it must be finite and at most %g in magnitude",
                 is_push_ ? "gradient" : "new value", locate(bad - to.begin()), value, limit);
}

absl::Status StagedPart::Add(const v1::Tensor& piece) {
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
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(piece.type()));
  const absl::StatusOr<int64_t> count = CountItems(piece.data(), ElementBytes(type), "elements");
  if (!count.ok()) return Within("tensor " + Quote(piece.name()), count.status());
  if (*count == 0) return absl::OkStatus();

  Dense& dense = dense_[found->second];
  const BlockMap& blocks = layout.blocks(tensor);
  const int64_t room = blocks.RunLength(resources_.shard, dense.filled);
  const int64_t offset = blocks.GlobalOffset(resources_.shard, dense.filled);
  if (piece.offset() != offset || *count > room) {
    return Invalid("tensor %s has shape %s, and this shard expects %s, but got %s at offset %d",
                   Quote(piece.name()), FormatShape(ShapeOf(layout.spec().tensors(tensor))),
                   room == 0 ? "no more of it"
                             : absl::StrFormat("up to %d elements at offset %d", room, offset),
                   Count(*count, "element"), piece.offset());
  }
  const std::span<float> to(dense.values + dense.filled, *count);
  dense.filled += *count;
  // A buffer may be a mask of infinities, and no rule computes with it.
  if (layout.spec().tensors(tensor).buffer()) {
    DecodeElements(piece.data().data(), type, to);
    return absl::OkStatus();
  }
  return CopyIn(piece.data().data(), type, to, [&](int64_t index) {
    return absl::StrFormat("tensor %s at element %d", Quote(piece.name()), offset + index);
  });
}

absl::Status StagedPart::Add(const v1::Rows& piece) {
  PARAMD_ASSIGN_OR_RETURN(const int table, model_->layout.FindTable(piece.table()));
  const auto found = sparse_index_.find(table);
  if (found == sparse_index_.end()) {
    return Invalid("table %s is not in the write's header", Quote(piece.table()));
  }
  Sparse& sparse = sparse_[found->second];
  PARAMD_ASSIGN_OR_RETURN(const ElementType type, ElementTypeOf(piece.type()));
  PARAMD_ASSIGN_OR_RETURN(const int64_t count, model_->CheckIds(table, piece, resources_.shard));
  if (count > std::ssize(sparse.ids) - sparse.filled) {
    return Invalid("table %s got more than the %s that the header declares", Quote(piece.table()),
                   Count(std::ssize(sparse.ids), "row"));
  }
  const auto dim = static_cast<int64_t>(model_->tables[table]->dim());
  if (const size_t bytes = count * dim * ElementBytes(type); piece.data().size() != bytes) {
    return Invalid("table %s has rows of width %d, so %s need %d bytes of data, but got %d",
                   Quote(piece.table()), dim, Count(count, "id"), bytes, piece.data().size());
  }
  if (count == 0) return absl::OkStatus();
  std::memcpy(&sparse.ids[sparse.filled], piece.ids().data(), piece.ids().size());
  const std::span<float> to(sparse.values + sparse.filled * dim, count * dim);
  sparse.filled += count;
  return CopyIn(piece.data().data(), type, to, [&](int64_t index) {
    return absl::StrFormat("table %s at id %d, column %d", Quote(piece.table()),
                           IdAt(piece.ids(), index / dim), index % dim);
  });
}

absl::Status StagedPart::Finish() {
  const v1::JobSpec& spec = model_->layout.spec();
  for (const Dense& dense : dense_) {
    const int64_t expected = model_->tensors[dense.tensor]->geometry().local_elements;
    if (dense.filled == expected) continue;
    const v1::TensorSpec& tensor = spec.tensors(dense.tensor);
    return Invalid("the write is incomplete: tensor %s of shape %s got %d of its %s on this shard",
                   Quote(tensor.name()), FormatShape(ShapeOf(tensor)), dense.filled,
                   Count(expected, "element"));
  }
  for (const Sparse& sparse : sparse_) {
    if (sparse.filled != std::ssize(sparse.ids)) {
      return Invalid("the write is incomplete: table %s got %d of the %s that the header declares",
                     Quote(spec.tables(sparse.table).name()), sparse.filled,
                     Count(std::ssize(sparse.ids), "row"));
    }
    PARAMD_RETURN_IF_ERROR(ReserveNewRows(sparse));
  }
  model_.reset();
  return absl::OkStatus();
}

absl::Status StagedPart::ReserveNewRows(const Sparse& rows) {
  const RowTable& table = *model_->tables[rows.table];
  // Looking the ids up costs as much as a lookup, so it is left until memory is short.
  const int64_t at_most_bytes = std::ssize(rows.ids) * table.row_bytes();
  absl::StatusOr<MemoryPool::Reservation> reservation = resources_.memory.Reserve(
      at_most_bytes, "", /*spare_bytes=*/resources_.memory.limit_bytes() / 4);
  if (!reservation.ok()) {
    const int64_t absent = table.CountAbsent(rows.ids);
    const std::string purpose =
        absl::StrFormat("adding %s to table %s", Count(absent, "row"),
                        Quote(model_->layout.spec().tables(rows.table).name()));
    reservation = resources_.memory.Reserve(absent * table.row_bytes(), purpose.c_str());
    PARAMD_RETURN_IF_ERROR(reservation.status());
  }
  row_memory_->new_rows.push_back(*std::move(reservation));
  return absl::OkStatus();
}

}  // namespace paramd::server
