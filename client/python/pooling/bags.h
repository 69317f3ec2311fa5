#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"

// Pools rows into bags, and takes the bags' gradients back to the rows.
//
// Sums run in the order of the ids, so every machine gives the same bits. Input that does not fit
// is refused before anything is written.
namespace paramd::pooling {

// It may be some of the columns of a wider one.
template <class Element>
struct Matrix {
  Element* Row(size_t row) const { return data + row * stride; }

  Element* data;
  size_t rows;
  size_t width;
  size_t stride;
};

struct Bags {
  // For each id its row, or kNoPlace to leave it out.
  std::span<const int64_t> places;
  // Where each bag begins among `places`, and where the last ends.
  std::span<const int64_t> offsets;
  // One for each place, or none.
  std::span<const float> weights;
  // Whether a sum is divided by the number of its rows.
  bool is_mean = false;
};

// Sets each row of `pooled` from its bag. An empty bag gives zeros.
absl::Status Pool(const Bags& bags, Matrix<const float> rows, Matrix<float> pooled);

// Adds to `row_gradients` what follows from `gradient`, which is that of the pooled rows.
absl::Status Scatter(const Bags& bags, Matrix<const float> gradient, Matrix<float> row_gradients);

// The same for the weights of a sum, of which `weight_gradients` has one for each place.
absl::Status AddWeightGradients(const Bags& bags, Matrix<const float> rows,
                                Matrix<const float> gradient, std::span<float> weight_gradients);

}  // namespace paramd::pooling
