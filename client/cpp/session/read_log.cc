#include "client/cpp/session/read_log.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace paramd::client {
namespace {

constexpr size_t kStepsRemembered = 4096;
// Of a larger lookup only the first are kept, and edits of the rest are merged.
constexpr size_t kIdsRemembered = size_t{1} << 20;

}  // namespace

void ReadLog::NoteStep(int64_t step, int64_t position) {
  const absl::MutexLock lock(&mu_);
  if (step == steps_.back().step || position <= steps_.back().position) return;
  steps_.push_back({step, position});
  if (steps_.size() > kStepsRemembered) steps_.pop_front();
}

void ReadLog::NoteTensors(const std::vector<DenseOut>& out, int64_t step, int64_t position) {
  NoteStep(step, position);
  const absl::MutexLock lock(&mu_);
  for (const DenseOut& array : out) tensors_[array.name] = position;
}

void ReadLog::NoteRows(std::span<const RowsOut> out, int64_t step, int64_t position) {
  NoteStep(step, position);
  const absl::MutexLock lock(&mu_);
  for (const RowsOut& array : out) {
    const auto ids = array.ids.first(std::min(array.ids.size(), kIdsRemembered));
    LastLookup& last = tables_[array.table];
    last.position = position;
    last.ids.assign(ids.begin(), ids.end());
  }
}

int64_t ReadLog::PositionAt(int64_t step, int64_t last_read) const {
  bool was_seen_later = false;
  int64_t earlier = 0;
  for (size_t i = steps_.size(); i > 0; --i) {
    const StepStart& start = steps_[i - 1];
    if (start.position > last_read) {
      was_seen_later |= start.step == step;
    } else if (start.step == step) {
      return start.position;
    } else if (start.step < step) {
      earlier = std::max(earlier, start.position);
    }
  }
  // A load or a push has brought the job there, but the weights are still those of the last read.
  return was_seen_later ? last_read : earlier;
}

int64_t ReadLog::PositionOfTensor(const std::string& name, std::optional<int64_t> step) const {
  const absl::MutexLock lock(&mu_);
  const auto found = tensors_.find(name);
  const int64_t last_read = found != tensors_.end() ? found->second : joined_;
  return step ? PositionAt(*step, last_read) : last_read;
}

int64_t ReadLog::PositionOfRows(const std::string& table, std::span<const int64_t> ids,
                                std::optional<int64_t> step) const {
  const absl::MutexLock lock(&mu_);
  const auto found = tables_.find(table);
  if (found == tables_.end()) return step ? PositionAt(*step, joined_) : joined_;
  const LastLookup& last = found->second;
  if (step) return PositionAt(*step, last.position);
  const absl::flat_hash_set<int64_t> read(last.ids.begin(), last.ids.end());
  const bool has_all = std::ranges::all_of(ids, [&](int64_t id) { return read.contains(id); });
  return has_all ? last.position : joined_;
}

}  // namespace paramd::client
