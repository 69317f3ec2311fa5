#include "server/config/placement.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "common/form/block_map.h"
#include "common/form/job_layout.h"

namespace paramd::server {
namespace {

// Depends on the shape alone, and holds whole rows if a row fits.
int64_t BlockElements(std::span<const int64_t> shape) {
  const int64_t row = RowElements(shape);
  return row == 0 || row > kBlockElements ? kBlockElements : kBlockElements / row * row;
}

}  // namespace

v1::JobLayout PlaceTensors(const v1::JobSpec& spec, const v1::JobLayout& previous,
                           int shard_count) {
  v1::JobLayout layout;
  *layout.mutable_spec() = spec;
  *layout.mutable_placements() = previous.placements();
  layout.set_shard_count(shard_count);
  layout.set_revision(previous.revision() + 1);

  std::vector<int64_t> load(shard_count);
  for (int i = 0; i < spec.tensors_size(); ++i) {
    const std::span<const int64_t> shape = ShapeOf(spec.tensors(i));
    if (i == layout.placements_size()) {
      v1::TensorPlacement& placement = *layout.add_placements();
      placement.set_block_elements(BlockElements(shape));
      placement.set_first_shard(
          static_cast<int>(std::min_element(load.begin(), load.end()) - load.begin()));
    }
    const BlockMap blocks(WordCount(spec.tensors(i)), layout.placements(i).block_elements(),
                          layout.placements(i).first_shard(), shard_count);
    for (int shard = 0; shard < shard_count; ++shard) load[shard] += blocks.LocalElements(shard);
  }
  return layout;
}

v1::JobLayout PlaceLike(const v1::JobSpec& spec, const v1::JobLayout& stored, int shard_count) {
  v1::JobLayout layout = PlaceTensors(spec, v1::JobLayout(), shard_count);
  std::map<std::string, v1::TensorPlacement> placements;
  for (int i = 0; i < stored.placements_size(); ++i) {
    placements[stored.spec().tensors(i).name()] = stored.placements(i);
  }
  for (int i = 0; i < spec.tensors_size(); ++i) {
    v1::TensorPlacement& placement = *layout.mutable_placements(i);
    const v1::TensorPlacement& before = placements.at(spec.tensors(i).name());
    placement.set_block_elements(before.block_elements());
    if (stored.shard_count() == shard_count) placement.set_first_shard(before.first_shard());
  }
  return layout;
}

}  // namespace paramd::server
