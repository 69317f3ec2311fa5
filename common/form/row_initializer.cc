#include "common/form/row_initializer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd {

absl::Status CheckInitializer(const v1::Initializer& init) {
  for (const double value :
       {init.uniform().low(), init.uniform().high(), init.normal().mean(), init.normal().std()}) {
    if (!(std::abs(value) <= kMaxMagnitude)) {
      return Invalid("the init holds %s; magnitudes may be at most %s", FormatNumber(value),
                     FormatNumber(kMaxMagnitude));
    }
  }
  if (init.uniform().low() > init.uniform().high()) {
    return Invalid("the init's 'low' (%s) is above its 'high' (%s)",
                   FormatNumber(init.uniform().low()), FormatNumber(init.uniform().high()));
  }
  if (init.normal().std() < 0) {
    return Invalid("the init's 'std' must be at least 0, but is %s",
                   FormatNumber(init.normal().std()));
  }
  return absl::OkStatus();
}

v1::Initializer EffectiveInitializer(const v1::TableSpec& table, uint64_t job_seed) {
  v1::Initializer init = table.init();
  if (!init.has_key()) init.set_key(MixText(Mix(job_seed), table.name()));
  return init;
}

RowInitializer::RowInitializer(const v1::TableSpec& table, uint64_t job_seed)
    : init_(EffectiveInitializer(table, job_seed)) {}

void RowInitializer::Fill(int64_t id, std::span<float> row) const {
  const uint64_t row_key = Mix(init_.key() ^ static_cast<uint64_t>(id));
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

}  // namespace paramd
