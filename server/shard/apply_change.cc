#include "server/shard/apply_change.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "common/base/limits.h"
#include "server/shard/change_form.h"
#include "server/shard/update.h"
#include "server/storage/host_copies.h"

namespace paramd::server {
namespace {

using Floats = std::span<float>;
using GivenFloats = std::span<const float>;

// An edit's values are those that it has made, then those that it had read.
void MergeEdit(GivenFloats edit, Floats weights) {
  for (size_t i = 0; i < weights.size(); ++i) {
    const float after = edit[i];
    const float before = edit[weights.size() + i];
    weights[i] = weights[i] == before ? after : weights[i] + (after - before);
  }
}

bool HaveSameBits(GivenFloats a, GivenFloats b) {
  return std::memcmp(a.data(), b.data(), a.size_bytes()) == 0;
}

// An image is `size` weights, as many for each of `slots`, and the state of their norms. This sets
// the slots from the front of `given`, and returns the rest of that.
GivenFloats FillSlots(GivenFloats given, size_t size, int slots, bool has_average,
                      bool without_average, int64_t updates, Floats image) {
  const size_t count = size * (slots - (has_average && without_average ? 1 : 0));
  std::copy_n(given.begin(), count, &image[size]);
  if (has_average) {
    const Floats average = image.subspan(size * slots, size);
    if (without_average) std::copy_n(image.begin(), size, average.begin());
    // The first update starts it from the weights, and counts on zeros.
    if (updates == 0) std::ranges::fill(average, 0.0F);
  }
  return given.subspan(count);
}

// Its caller preserves each tensor and the rows of each part before they change.
class Change {
 public:
  Change(const v1::AssignOptions& assign, const Mutation& mutation)
      : assign_(assign),
        model_(mutation.model),
        resources_(mutation.resources),
        position_(mutation.position) {}

  void MergeTensor(const StagedPart::Dense& dense) const {
    const int64_t updates = model_.tensors[dense.tensor]->updates();
    RewriteBlocks(dense, updates, [](GivenFloats given, size_t size, Floats image) {
      MergeEdit(given, image.first(size));
    });
  }

  void LoadState(const StagedPart::Dense& dense, const v1::StateLoad::TensorState& state) const {
    DenseTensor& tensor = *model_.tensors[dense.tensor];
    const DenseTensor::Geometry& geometry = tensor.geometry();
    RewriteBlocks(dense, state.updates(), [&](GivenFloats given, size_t size, Floats image) {
      if (state.reset()) {
        std::ranges::fill(image.subspan(size), 0.0F);
        return;
      }
      const GivenFloats repeated =
          FillSlots(given, size, geometry.state_slots, geometry.has_average,
                    state.without_average(), state.updates(), image);
      const Floats norms = image.subspan(size * (1 + geometry.state_slots));
      for (size_t i = 0; i < norms.size(); ++i) norms[i] = repeated[i * geometry.norm_size];
    });
    std::ranges::fill(tensor.spanning_norm_states(), 0.0F);
    std::ranges::copy(state.wide_rows(), tensor.spanning_norm_states().begin());
  }

  void EditRows(const StagedPart::Sparse& sparse, bool merges) const {
    RowTable& table = *model_.tables[sparse.table];
    RewriteRows(sparse, [&](size_t /*place*/, GivenFloats given, RowTable::HostRow& row) {
      const Floats weights = row.image.first(table.dim());
      if (!merges) {
        std::copy_n(given.begin(), table.dim(), weights.begin());
      } else if (!HaveSameBits(weights, given)) {
        MergeEdit(given, weights);
      }
      row.idle = 0;
      row.is_held = true;
    });
    table.DeleteCandidates(sparse.ids, position_);
  }

  void LoadRows(const StagedPart::Sparse& sparse) const {
    const v1::TableLoad& load = assign_.load_table();
    RowTable& table = *model_.tables[sparse.table];
    if (load.stage() == v1::TableLoad::STAGE_DROP) return DropRows(sparse);
    if (load.stage() == v1::TableLoad::STAGE_CANDIDATES) {
      return table.SetCandidates(sparse.ids, sparse.updates, sparse.idle, position_);
    }
    RewriteRows(sparse, [&](size_t place, GivenFloats given, RowTable::HostRow& row) {
      row.is_held = true;
      if (!load.state()) {
        std::ranges::copy(given, row.image.begin());
        return;
      }
      row.updates = sparse.updates[place];
      row.idle = sparse.idle[place];
      const GivenFloats norm =
          FillSlots(given, table.dim(), table.format().state_slots(), table.format().has_average(),
                    load.without_average(), row.updates, row.image);
      std::ranges::copy(norm, row.image.last(norm.size()).begin());
    });
    table.DeleteCandidates(sparse.ids, position_);
  }

 private:
  // A row stays while it has weights or state of its own, so the two can be loaded in either order.
  void DropRows(const StagedPart::Sparse& sparse) const {
    const v1::TableLoad& load = assign_.load_table();
    const RowTable& table = *model_.tables[sparse.table];
    const std::shared_ptr<const RowInitializer> initializer = table.initializer();
    std::vector<float> initial(table.dim());
    RewriteRows(sparse, [&](size_t place, GivenFloats /*given*/, RowTable::HostRow& row) {
      if (load.drop_whole()) row.is_held = false;
      if (!row.is_held) return;
      initializer->Fill(sparse.ids[place], initial);
      table.format().Round(initial);
      row.is_held = load.state() ? !HaveSameBits(initial, row.image) : row.updates > 0;
      if (load.only_deletes()) return;
      if (load.state()) {
        std::ranges::fill(row.image.subspan(table.dim()), 0.0F);
        row.updates = 0;
      } else {
        std::ranges::copy(initial, row.image.begin());
      }
    });
  }

  // Calls rewrite(given, size, image) for each block of `size` weights, with its copies end to end.
  template <class Rewrite>
  void RewriteBlocks(const StagedPart::Dense& dense, int64_t updates,
                     const Rewrite& rewrite) const {
    DenseTensor& tensor = *model_.tensors[dense.tensor];
    std::vector<float> given;
    std::vector<float> image;
    for (int64_t block = 0; block < tensor.block_count(); ++block) {
      const auto size = static_cast<size_t>(tensor.BlockSize(block));
      given.resize(size * dense.copies);
      for (int copy = 0; copy < dense.copies; ++copy) {
        const int64_t start = copy * tensor.geometry().local_elements + tensor.BlockStart(block);
        CopyToHost(resources_.backend, {dense.values + start, size}, &given[copy * size]);
      }
      image.resize(tensor.ImageFloats(block));
      tensor.SaveBlock(block, image.data());
      rewrite(given, size, image);
      tensor.LoadBlock(block, image.data(), updates);
    }
  }

  // Calls rewrite(place, given, row) for each row.
  template <class Rewrite>
  void RewriteRows(const StagedPart::Sparse& sparse, const Rewrite& rewrite) const {
    RowTable& table = *model_.tables[sparse.table];
    const auto width = static_cast<size_t>(FloatsPerRow(assign_, sparse.table, model_));
    const size_t most = table.format().RowsPerBatch(RowView::kImage);
    std::vector<float> given;
    for (size_t first = 0; first < sparse.ids.size(); first += most) {
      const size_t count = std::min(most, sparse.ids.size() - first);
      given.resize(count * width);
      CopyToHost(resources_.backend, {sparse.values + first * width, given.size()}, given.data());
      table.Rewrite(std::span(sparse.ids).subspan(first, count), position_,
                    [&](size_t i, RowTable::HostRow& row) {
                      rewrite(first + i, GivenFloats(given).subspan(i * width, width), row);
                    });
    }
  }

  const v1::AssignOptions& assign_;
  const Model& model_;
  const ShardResources& resources_;
  const int64_t position_;
};

absl::flat_hash_set<int> SetOf(const google::protobuf::RepeatedField<int>& indices) {
  return {indices.begin(), indices.end()};
}

}  // namespace

Task<absl::Status> ApplyChange(const StagedPart& part, const peer::AppliedChanges& changes,
                               const Mutation& mutation) {
  const Model& model = mutation.model;
  const v1::AssignOptions& assign = part.assign();
  const Change change(assign, mutation);
  const absl::flat_hash_set<int> set_tensors = SetOf(changes.set_tensors());
  const absl::flat_hash_set<int> merged_tensors = SetOf(changes.merged_tensors());
  for (int place = 0; const StagedPart::Dense& dense : part.dense()) {
    const bool is_set = set_tensors.contains(dense.tensor);
    const bool loads_state = is_set && assign.has_load_state();
    const bool merges = !is_set && !assign.has_load_state() &&
                        merged_tensors.contains(dense.tensor) && dense.copies == 2;
    if (loads_state || merges) co_await mutation.BeginTensor(dense.tensor);
    if (loads_state) {
      change.LoadState(dense, assign.load_state().tensors(place));
    } else if (merges) {
      change.MergeTensor(dense);
    } else if (is_set) {
      co_await AssignTensor(dense, mutation);
    }
    ++place;
  }
  const absl::flat_hash_set<int> set_tables = SetOf(changes.set_tables());
  const absl::flat_hash_set<int> merged_tables = SetOf(changes.merged_tables());
  if (assign.has_load_table() && assign.load_table().stage() == v1::TableLoad::STAGE_UNSPECIFIED) {
    const int table = model.layout.FindTable(assign.load_table().table()).value();
    const v1::JobSpec& spec = model.layout.spec();
    if (assign.load_table().state()) {
      PARAMD_CO_RETURN_IF_ERROR(co_await mutation.DropAllCandidates(table));
    } else {
      model.tables[table]->SetInitializer(RowInitializer(spec.tables(table), spec.seed()));
    }
  }
  for (const StagedPart::Sparse& sparse : part.sparse()) {
    const bool merges = assign.edit().merge() && merged_tables.contains(sparse.table);
    if (!assign.has_load_table() && !merges && !set_tables.contains(sparse.table)) continue;
    co_await mutation.BeginRows(sparse.table, sparse.ids);
    if (assign.has_load_table()) {
      change.LoadRows(sparse);
      model.tables[sparse.table]->Trim();
    } else {
      change.EditRows(sparse, merges);
      PARAMD_CO_RETURN_IF_ERROR(co_await mutation.EndRows(sparse.table));
    }
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
