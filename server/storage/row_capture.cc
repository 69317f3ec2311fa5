#include "server/storage/row_capture.h"

#include <algorithm>

#include "common/base/status.h"

namespace paramd::server {

RowCapture::RowCapture(std::shared_ptr<TieredRows> rows, std::optional<Since> since, RowView view)
    : rows_(std::move(rows)),
      since_(since),
      view_(view),
      clock_(rows_->hot().clock()),
      table_size_(rows_->size()) {
  if (since) journaled_ = rows_->journal().After(since->position).ids;
  {
    const absl::MutexLock lock(&rows_->moves_mu_);
    if (rows_->cold_size() > 0) {
      cold_ = rows_->cold_->store().Freeze();
      summary_ = rows_->cold_->summary();
    }
    hot_size_ =
        rows_->hot().MarkDue(due_, since ? std::optional(since->clock) : std::nullopt, journaled_);
  }
  std::ranges::sort(journaled_);
  journaled_.erase(std::unique(journaled_.begin(), journaled_.end()), journaled_.end());
  if (cold_ == nullptr || (since && summary_.newest_write <= since->clock)) return;
  if (since && summary_.listed_after <= since->clock) {
    next_list_.emplace();
  } else {
    next_key_ = 0;
  }
}

HostRows RowCapture::Take(std::span<const int64_t> ids) {
  HostRows rows;
  rows_->hot().TakeDue(due_, ids, view_, rows);
  return rows;
}

HostRows RowCapture::TakeNext() {
  HostRows rows;
  rows_->hot().TakeNextDue(due_, view_, rows);
  return rows;
}

std::optional<int64_t> RowCapture::cold_size() const {
  if (cold_ == nullptr || !since_) return summary_.size;
  return has_more_cold() ? std::nullopt : std::optional<int64_t>(0);
}

absl::StatusOr<HostRows> RowCapture::NextJournaled(std::vector<int64_t>& deleted) {
  const size_t count =
      std::min(format().RowsPerBatch(RowView::kStored), journaled_.size() - next_journaled_);
  const auto ids = std::span(journaled_).subspan(next_journaled_, count);
  next_journaled_ += count;
  HostRows rows;
  if (cold_ != nullptr) {
    PARAMD_ASSIGN_OR_RETURN(rows, rows_->cold_->Get(*cold_, ids));
  }
  std::vector<int64_t> present = rows.ids;
  std::ranges::sort(present);
  std::ranges::set_difference(ids, present, std::back_inserter(deleted));
  return rows;
}

absl::StatusOr<bool> RowCapture::AreListsShort() const {
  const size_t batch = format().RowsPerBatch(RowView::kStored);
  int64_t left = summary_.size / 8 + 64;
  for (std::optional<std::string> next = ""; next && left >= 0;) {
    PARAMD_ASSIGN_OR_RETURN(const auto listed,
                            rows_->cold_->ReadLists(*cold_, since_->clock, batch, next));
    left -= std::ssize(listed);
  }
  return left >= 0;
}

absl::StatusOr<HostRows> RowCapture::NextStored() {
  const ColdRows& cold = *rows_->cold_;
  const size_t most = format().RowsPerBatch(RowView::kStored);
  if (next_list_ == "") {
    PARAMD_ASSIGN_OR_RETURN(const bool are_short, AreListsShort());
    if (!are_short) next_list_.reset();
    if (!are_short) next_key_ = 0;
  }
  HostRows rows;
  if (next_list_) {
    PARAMD_ASSIGN_OR_RETURN(auto listed, cold.ReadLists(*cold_, since_->clock, most, next_list_));
    PARAMD_ASSIGN_OR_RETURN(rows, cold.Get(*cold_, std::move(listed)));
  } else {
    PARAMD_ASSIGN_OR_RETURN(rows, cold.Scan(*cold_, *next_key_, ~uint64_t{0}, most));
    next_key_ = rows.size() == most ? ScanKey(rows.ids.back()) + 1 : 0;
    if (next_key_ == 0U) next_key_.reset();
  }
  if (!since_) return rows;
  rows.Filter([&](size_t i) {
    return rows.written_at[i] > since_->clock &&
           !std::ranges::binary_search(journaled_, rows.ids[i]);
  });
  return rows;
}

absl::StatusOr<HostRows> RowCapture::NextCold(std::vector<int64_t>& deleted) {
  absl::StatusOr<HostRows> rows =
      next_journaled_ < journaled_.size() ? NextJournaled(deleted) : NextStored();
  PARAMD_RETURN_IF_ERROR(rows_->AsDiskError(rows.status()));
  format().Convert(*rows, view_);
  return rows;
}

}  // namespace paramd::server
