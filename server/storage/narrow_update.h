#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "server/storage/row_format.h"

namespace paramd::server {

// Lets the kernels, which compute in float32, update rows that are stored narrow. Not thread-safe.
class NarrowUpdate {
 public:
  // Makes room for so many more rows of one format.
  void Expect(const RowFormat& format, size_t rows) {
    format_ = &format;
    next_ = images_.emplace_back(new float[rows * format.Floats(RowView::kImage)]).get();
  }

  // Returns the image to update in place of the stored row.
  float* Widen(float* stored, uint64_t seed) {
    float* const image = std::exchange(next_, next_ + format_->Floats(RowView::kImage));
    format_->Read(stored, 0, RowView::kImage, image);
    rows_.push_back({format_, stored, image, seed});
    return image;
  }

  // Stores all images, while their stripes are still locked.
  void Finish() const {
    for (const Row& row : rows_) {
      row.format->RoundStochastically({row.image, row.format->dim()}, row.seed);
      row.format->Write(row.image, RowView::kImage, row.stored);
    }
  }

 private:
  struct Row {
    const RowFormat* format;
    float* stored;
    float* image;
    uint64_t seed;
  };

  const RowFormat* format_ = nullptr;
  float* next_ = nullptr;
  std::vector<std::unique_ptr<float[]>> images_;
  std::vector<Row> rows_;
};

}  // namespace paramd::server
