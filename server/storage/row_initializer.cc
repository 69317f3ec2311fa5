#include "server/storage/row_initializer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "proto/hash.h"

namespace paramd::server {

RowInitializer::RowInitializer(const v1::TableSpec& table, uint64_t job_seed)
    : init_(table.init()), table_key_(MixText(Mix(job_seed), table.name())) {}

void RowInitializer::Fill(int64_t id, std::span<float> row) const {
  const uint64_t row_key = Mix(table_key_ ^ static_cast<uint64_t>(id));
  const auto uniform = [row_key](size_t j) {
    return static_cast<double>(static_cast<int64_t>(Mix(row_key + j) >> 11)) * 0x1p-53;
  };
  if (init_.has_uniform()) {
    const double low = init_.uniform().low();
    const double width = init_.uniform().high() - low;
    for (size_t j = 0; j < row.size(); ++j) row[j] = static_cast<float>(low + width * uniform(j));
  } else if (init_.has_normal()) {
    const double mean = init_.normal().mean();
    for (size_t j = 0; j < row.size(); j += 2) {
      const double radius = init_.normal().std() * std::sqrt(-2 * std::log(1 - uniform(j)));
      const double angle = 2 * std::numbers::pi * uniform(j + 1);
      const double x = radius * std::cos(angle);
      const double y = radius * std::sin(angle);
      row[j] = static_cast<float>(mean + x);
      if (j + 1 < row.size()) row[j + 1] = static_cast<float>(mean + y);
    }
  } else {
    std::fill(row.begin(), row.end(), 0.0F);
  }
}

}  // namespace paramd::server
