#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/wire/element_codec.h"
#include "kernels/optimizer.h"
#include "paramd/v1/job.pb.h"

namespace paramd::server {

// What is read or written of a row.
enum class RowView {
  // In float32: its weights, each slot of their state, and the state of its norm.
  kImage,
  kWeights,
  // The weights, if it has no average or has had no update.
  kAverage,
  // The image with the weights in the table's own type.
  kStored,
};

// Some rows in the host's memory, each with the floats of one view.
struct HostRows {
  size_t size() const { return ids.size(); }
  void Add(int64_t id, uint32_t update_count, int64_t written) {
    ids.push_back(id);
    updates.push_back(update_count);
    written_at.push_back(written);
  }
  // Keeps the rows for which keep(place) holds.
  template <class Keep>
  void Filter(const Keep& keep) {
    const size_t floats = ids.empty() ? 0 : values.size() / ids.size();
    size_t kept = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!keep(i) || kept++ == i) continue;
      ids[kept - 1] = ids[i];
      updates[kept - 1] = updates[i];
      written_at[kept - 1] = written_at[i];
      std::copy_n(values.data() + i * floats, floats, values.data() + (kept - 1) * floats);
    }
    ids.resize(kept);
    updates.resize(kept);
    written_at.resize(kept);
    values.resize(kept * floats);
  }

  std::vector<int64_t> ids;
  std::vector<uint32_t> updates;
  // On their table's clock.
  std::vector<int64_t> written_at;
  std::vector<float> values;
};

// How a table stores each row. All that it reads and writes is in the host's memory. Immutable.
class RowFormat {
 public:
  // That of candidates, which have no values.
  RowFormat() = default;
  RowFormat(const v1::TableSpec& spec, const kernels::OptimizerTraits& traits);

  size_t dim() const { return dim_; }
  int state_slots() const { return state_slots_; }
  bool has_average() const { return has_average_; }
  bool has_norm_state() const { return has_norm_state_; }
  bool is_narrow() const { return type_ != ElementType::kFloat32; }
  // The largest weight that it can hold.
  float largest() const;

  size_t Floats(RowView view) const;
  // About a chunk's worth.
  size_t RowsPerBatch(RowView view) const;
  // Where the view begins in the image of a row that has had so many updates.
  size_t Offset(RowView view, uint32_t updates) const {
    return view == RowView::kAverage && has_average_ && updates > 0 ? state_slots_ * dim_ : 0;
  }

  void Read(const float* stored, uint32_t updates, RowView view, float* to) const;
  // Turns stored rows into a view of them.
  void Convert(HostRows& rows, RowView view) const;
  // From an image or weights, which round to the nearest value.
  void Write(const float* from, RowView view, float* stored) const;
  // Rounds as Write does.
  void Round(std::span<float> weights) const;
  // Rounds each weight up or down, so that it is right on average. `seed` decides which.
  void RoundStochastically(std::span<float> weights, uint64_t seed) const;

 private:
  size_t state_floats() const { return dim_ * state_slots_ + (has_norm_state_ ? 1 : 0); }
  size_t stored_weight_floats() const { return is_narrow() ? (dim_ + 1) / 2 : dim_; }

  size_t dim_ = 0;
  int state_slots_ = 0;
  bool has_average_ = false;
  bool has_norm_state_ = false;
  ElementType type_ = ElementType::kFloat32;
};

}  // namespace paramd::server
