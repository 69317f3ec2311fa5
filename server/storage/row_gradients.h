#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "server/storage/row_slots.h"

namespace paramd::server {

// The gradients for one stripe of a table. Their values are in the back end's memory.
struct StripeGradients {
  struct Row {
    int64_t id;
    float* values;
    // Where the table had it when it was staged, so that the update need not search again.
    uint32_t slot = kNoSlot;
  };
  // A further gradient for the id of `rows[row]`.
  struct Repeat {
    size_t row;
    const float* values;
  };

  // Takes the ids in their order. The gradient of ids[i] is row positions[i] of `values`.
  static StripeGradients Of(std::span<const int64_t> ids, std::span<const uint32_t> positions,
                            float* values, size_t dim);

  // Their ids are distinct.
  std::vector<Row> rows;
  // In their order. They are still to be added.
  std::vector<Repeat> repeats;
  // The index's count when the first of the slots was found.
  uint64_t removals = 0;
};

// By stripe. Empty if there are none at all.
using RowGradients = std::vector<StripeGradients>;

}  // namespace paramd::server
