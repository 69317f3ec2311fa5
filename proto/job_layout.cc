#include "proto/job_layout.h"

#include <algorithm>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"

namespace paramd {
namespace {

template <class Specs>
std::vector<std::string> NamesOf(const Specs& specs) {
  std::vector<std::string> names;
  for (const auto& spec : specs) names.push_back(spec.name());
  return names;
}

}  // namespace

int64_t ElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

JobLayout::JobLayout(v1::JobLayout message) : message_(std::move(message)) {
  for (int i = 0; i < spec().tensors_size(); ++i) {
    const v1::TensorPlacement& placement = message_.placements(i);
    blocks_.emplace_back(ElementCount(ShapeOf(spec().tensors(i))), placement.block_elements(),
                         placement.first_shard(), shard_count());
    tensors_[spec().tensors(i).name()] = i;
  }
  for (int i = 0; i < spec().tables_size(); ++i) tables_[spec().tables(i).name()] = i;
}

absl::StatusOr<int> JobLayout::FindTensor(const std::string& name) const {
  if (const auto found = tensors_.find(name); found != tensors_.end()) return found->second;
  if (tables_.contains(name)) return Invalid("%s is a table, not a dense tensor", Quote(name));
  return Invalid("unknown tensor %s%s", Quote(name), Suggest(name, NamesOf(spec().tensors())));
}

absl::StatusOr<int> JobLayout::FindTable(const std::string& name) const {
  if (const auto found = tables_.find(name); found != tables_.end()) return found->second;
  if (tensors_.contains(name)) return Invalid("%s is a dense tensor, not a table", Quote(name));
  return Invalid("unknown table %s%s", Quote(name), Suggest(name, NamesOf(spec().tables())));
}

absl::Status JobLayout::CheckShape(int tensor, std::span<const int64_t> shape) const {
  const v1::TensorSpec& known = spec().tensors(tensor);
  if (std::equal(shape.begin(), shape.end(), known.shape().begin(), known.shape().end())) {
    return absl::OkStatus();
  }
  return Invalid("tensor %s has shape %s, but the array given has shape %s", Quote(known.name()),
                 FormatShape(ShapeOf(known)), FormatShape(shape));
}

absl::Status JobLayout::CheckId(int table, int64_t id) const {
  const v1::TableSpec& known = spec().tables(table);
  if (known.rows() == 0 || (id >= 0 && id < known.rows())) return absl::OkStatus();
  return Invalid("table %s takes ids in [0, %d), but got id %d", Quote(known.name()), known.rows(),
                 id);
}

}  // namespace paramd
