#include "server/shard/row_reader.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"

namespace paramd::server {

absl::StatusOr<RowReader> RowReader::Open(const v1::LookupHeader& header,
                                          std::shared_ptr<const Model> model, int shard) {
  RowReader reader;
  reader.average_ = header.average();
  if (reader.average_) PARAMD_RETURN_IF_ERROR(model->config.CheckHasAverage());
  PARAMD_ASSIGN_OR_RETURN(reader.type_, ElementTypeOf(header.type()));
  reader.model_ = std::move(model);
  reader.shard_ = shard;
  reader.declared_ = header.ids();
  reader.ids_.reserve(header.ids());
  return reader;
}

absl::Status RowReader::Add(const google::protobuf::RepeatedPtrField<v1::Rows>& wanted) {
  for (const v1::Rows& rows : wanted) {
    PARAMD_ASSIGN_OR_RETURN(const int table, model_->layout.FindTable(rows.table()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count, model_->CheckIds(table, rows, shard_));
    if (count > declared_ - std::ssize(ids_)) {
      return Invalid("the lookup got more than the %s that the header declares",
                     Count(declared_, "id"));
    }
    if (count == 0) continue;
    ids_.resize(ids_.size() + count);
    std::memcpy(&ids_[ids_.size() - count], rows.ids().data(), rows.ids().size());
    if (runs_.empty() || runs_.back().table != table) runs_.push_back({table, 0});
    runs_.back().end = ids_.size();
  }
  return absl::OkStatus();
}

absl::Status RowReader::CheckHasAllIds() const {
  if (!expects_ids()) return absl::OkStatus();
  return Invalid("the write is incomplete: its lookup got %d of the %s that the header declares",
                 ids_.size(), Count(declared_, "id"));
}

absl::Status RowReader::Read(size_t max_bytes, MessageWriter& chunk) {
  v1::Rows piece;
  piece.set_type(DataTypeOf(type_));
  while (!done() && chunk.size() < max_bytes) {
    const Run& run = runs_[next_run_];
    const RowTable& table = *model_->tables[run.table];
    const size_t row_bytes = table.dim() * ElementBytes(type_);
    const size_t most = (max_bytes - chunk.size()) / row_bytes + 1;
    const auto ids = std::span(ids_).subspan(next_id_, std::min(run.end - next_id_, most));
    piece.set_table(table.name());
    char* const data = chunk.AddPiece(v1::Chunk::kSparseFieldNumber, piece, ids.size() * row_bytes);
    PARAMD_RETURN_IF_ERROR(table.Lookup(ids, average_, type_, data).status());
    next_id_ += ids.size();
    if (next_id_ == run.end) ++next_run_;
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
