#include "server/serving/served_reads.h"

#include <algorithm>
#include <cstring>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/wire/chunk_codec.h"
#include "server/storage/stripes.h"

namespace paramd::server {

absl::StatusOr<ServedLookup> ServedLookup::Open(
    std::shared_ptr<const ServedStep> step,
    const google::protobuf::RepeatedPtrField<v1::Rows>& wanted, v1::DataType type, int shard) {
  ServedLookup lookup;
  PARAMD_ASSIGN_OR_RETURN(lookup.type_, ElementTypeOf(type));
  const Model& model = *step->model;
  for (const v1::Rows& rows : wanted) {
    PARAMD_ASSIGN_OR_RETURN(const int table, model.layout.FindTable(rows.table()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count, model.CheckIds(table, rows, shard));
    lookup.tables_.emplace_back(table, &rows.ids());
    lookup.reply_bytes_ += count * model.tables[table]->dim() * ElementBytes(lookup.type_) +
                           rows.table().size() + kPieceOverheadBytes;
  }
  lookup.step_ = std::move(step);
  return lookup;
}

absl::Status ServedLookup::CheckFitsOneReply() const {
  if (reply_bytes_ <= kMaxReplyBytes) return absl::OkStatus();
  return Exhausted("the rows take %d bytes, but a reply holds %d; ask for fewer a call",
                   reply_bytes_, kMaxReplyBytes);
}

absl::Status ServedLookup::Read(size_t max_bytes, int field, MessageWriter& message) {
  v1::Rows piece;
  piece.set_type(DataTypeOf(type_));
  std::vector<int64_t> ids;
  while (!done() && message.size() < max_bytes) {
    const auto [index, id_bytes] = tables_[next_];
    const RowTable& table = *step_->model->tables[index];
    const size_t row_bytes = table.dim() * ElementBytes(type_);
    const size_t count = id_bytes->size() / sizeof(int64_t);
    ids.resize(std::min(count - next_id_, (max_bytes - message.size()) / row_bytes + 1));
    piece.set_table(table.name());
    char* const data = message.AddPiece(field, piece, ids.size() * row_bytes);
    if (!ids.empty()) {
      std::memcpy(ids.data(), id_bytes->data() + next_id_ * sizeof(int64_t),
                  ids.size() * sizeof(int64_t));
      PARAMD_RETURN_IF_ERROR(step_->Lookup(index, ids, type_, data));
    }
    next_id_ += ids.size();
    if (next_id_ < count) continue;
    ++next_;
    next_id_ = 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<ServedScan> ServedScan::Open(std::shared_ptr<const ServedStep> step,
                                            const v1::ScanRowsRequest& request) {
  ServedScan scan;
  PARAMD_ASSIGN_OR_RETURN(scan.type_, ElementTypeOf(request.type()));
  PARAMD_ASSIGN_OR_RETURN(scan.table_, step->model->layout.FindTable(request.table()));
  scan.ids_only_ = request.ids_only();
  scan.next_ = request.start();
  std::vector<Changed>& changed = scan.changed_;
  for (auto delta = step->deltas.rbegin(); delta != step->deltas.rend(); ++delta) {
    for (const auto& [id, row] : (*delta)->Of(scan.table_).rows()) {
      changed.push_back({ScanKey(id), id, row == nullptr});
    }
  }
  // The latest change of each id stays.
  std::ranges::stable_sort(changed, {}, &Changed::key);
  const auto is_same = [](const Changed& a, const Changed& b) { return a.id == b.id; };
  changed.erase(std::unique(changed.begin(), changed.end(), is_same), changed.end());
  scan.step_ = std::move(step);
  return scan;
}

absl::StatusOr<v1::ScanRowsResponse> ServedScan::Read() {
  const RowTable& table = *step_->model->tables[table_];
  const size_t row_bytes = ids_only_ ? 0 : table.dim() * ElementBytes(type_);
  // From the table and from the deltas each.
  const size_t most = kChunkBytes / 2 / (row_bytes + sizeof(int64_t)) + 1;
  PARAMD_ASSIGN_OR_RETURN(TieredRows::Scanned scanned, table.rows()->Scan(next_, most));
  const auto is_within = [&](uint64_t key) { return scanned.next == 0 || key < scanned.next; };
  const auto first = std::ranges::lower_bound(changed_, next_, {}, &Changed::key);
  if (changed_.end() - first > static_cast<int64_t>(most) &&
      is_within(first[static_cast<int64_t>(most)].key)) {
    scanned.next = first[static_cast<int64_t>(most)].key;
  }
  std::vector<int64_t>& ids = scanned.ids;
  std::erase_if(ids, [&](int64_t id) {
    const uint64_t key = ScanKey(id);
    return !is_within(key) || std::ranges::binary_search(changed_, key, {}, &Changed::key);
  });
  for (auto one = first; one != changed_.end() && is_within(one->key); ++one) {
    if (!one->is_deleted) ids.push_back(one->id);
  }

  v1::ScanRowsResponse response;
  response.set_step(step_->step);
  response.set_next(next_ = scanned.next);
  v1::Rows& rows = *response.mutable_weights()->add_sparse();
  rows.set_table(table.name());
  rows.set_type(DataTypeOf(type_));
  if (ids.empty()) return response;
  rows.set_ids(ids.data(), ids.size() * sizeof(int64_t));
  if (ids_only_) return response;
  rows.mutable_data()->resize(ids.size() * row_bytes);
  PARAMD_RETURN_IF_ERROR(
      step_->Lookup(table_, ids, type_, rows.mutable_data()->data(), /*keeps=*/false));
  return response;
}

}  // namespace paramd::server
