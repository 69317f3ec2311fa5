#include "common/wire/scattered_bytes.h"

#include <array>
#include <cmath>

namespace paramd {

void ScatteredBytes::CopyTo(void* to, size_t bytes) {
  auto* next = static_cast<char*>(to);
  Read(bytes, [&](std::string_view run) { next = std::copy(run.begin(), run.end(), next); });
}

ScatteredBytes ScatteredBytes::Take(size_t bytes) {
  ScatteredBytes taken = *this;
  taken.size_ = bytes;
  Read(bytes, [](std::string_view /*run*/) {});
  return taken;
}

float ScatteredBytes::Decode(ElementType type, std::span<float> to, float scale) {
  const size_t width = ElementBytes(type);
  float largest = 0;
  while (!to.empty()) {
    const char* from = Run().data();
    size_t count = std::min(to.size(), run_.size() / width);
    std::array<char, sizeof(float)> broken{};
    if (count > 0) {
      Take(count * width);
    } else {
      CopyTo(broken.data(), width);
      from = broken.data();
      count = 1;
    }
    const float found = DecodeElements(from, type, to.first(count), scale);
    if (found > largest || std::isnan(found)) largest = found;
    to = to.subspan(count);
  }
  return largest;
}

}  // namespace paramd
