#include "server/storage/row_format.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "common/base/hash.h"
#include "common/base/limits.h"

namespace paramd::server {
namespace {

constexpr float kLargestFloat16 = 65504;

// Adds noise below the last of the bits that stay, and cuts it off again.
float RoundBits(float value, int lost_bits, uint32_t noise) {
  const uint32_t mask = (uint32_t{1} << lost_bits) - 1;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + (noise & mask)) & ~mask);
}

float RoundToFloat16(float value, uint32_t noise) {
  const float size = std::min(std::abs(value), kLargestFloat16);
  if (size >= 0x1p-14F) return std::copysign(RoundBits(size, 13, noise), value);
  // Denormal halves are 2^-24 apart, whatever their size.
  const uint32_t steps = (static_cast<uint32_t>(size * 0x1p40F) + noise) >> 16;
  return std::copysign(static_cast<float>(steps) * 0x1p-24F, value);
}

}  // namespace

RowFormat::RowFormat(const v1::TableSpec& spec, const kernels::OptimizerTraits& traits)
    : dim_(spec.dim()),
      state_slots_(traits.state_slots),
      has_average_(traits.has_average),
      has_norm_state_(traits.norm_scope == kernels::NormScope::kRow) {
  if (spec.dtype() == "bfloat16") type_ = ElementType::kBfloat16;
  if (spec.dtype() == "float16") type_ = ElementType::kFloat16;
}

float RowFormat::largest() const {
  return type_ == ElementType::kFloat16 ? kLargestFloat16 : std::numeric_limits<float>::max();
}

size_t RowFormat::Floats(RowView view) const {
  if (view == RowView::kImage) return dim_ + state_floats();
  return view == RowView::kStored ? stored_weight_floats() + state_floats() : dim_;
}

size_t RowFormat::RowsPerBatch(RowView view) const {
  constexpr size_t kCountBytes = 20;
  return kChunkBytes / (Floats(view) * sizeof(float) + kCountBytes) + 1;
}

void RowFormat::Read(const float* stored, uint32_t updates, RowView view, float* to) const {
  const float* state = stored + stored_weight_floats();
  if (view == RowView::kStored) {
    std::copy_n(stored, Floats(view), to);
  } else if (const size_t offset = Offset(view, updates); offset > 0) {
    std::copy_n(state + offset - dim_, dim_, to);
  } else {
    DecodeElements(stored, type_, {to, dim_});
    if (view == RowView::kImage) std::copy_n(state, state_floats(), to + dim_);
  }
}

void RowFormat::Convert(HostRows& rows, RowView view) const {
  if (view == RowView::kStored || (view == RowView::kImage && !is_narrow())) return;
  std::vector<float> values(rows.size() * Floats(view));
  for (size_t i = 0; i < rows.size(); ++i) {
    Read(rows.values.data() + i * Floats(RowView::kStored), rows.updates[i], view,
         values.data() + i * Floats(view));
  }
  rows.values = std::move(values);
}

void RowFormat::Write(const float* from, RowView view, float* stored) const {
  const auto is_too_large = [](float weight) { return std::abs(weight) > kLargestFloat16; };
  std::span<const float> weights(from, dim_);
  std::vector<float> clamped;
  if (type_ == ElementType::kFloat16 && std::ranges::any_of(weights, is_too_large)) {
    for (const float one : weights) clamped.push_back(std::clamp(one, -largest(), largest()));
    weights = clamped;
  }
  EncodeElements(weights, type_, stored);
  if (view == RowView::kImage) {
    std::copy_n(from + dim_, state_floats(), stored + stored_weight_floats());
  }
}

void RowFormat::Round(std::span<float> weights) const {
  if (!is_narrow()) return;
  std::vector<float> stored(stored_weight_floats());
  Write(weights.data(), RowView::kWeights, stored.data());
  Read(stored.data(), 0, RowView::kWeights, weights.data());
}

void RowFormat::RoundStochastically(std::span<float> weights, uint64_t seed) const {
  constexpr size_t kColumnsPerHash = 4;
  uint64_t hash = 0;
  for (size_t i = 0; i < weights.size(); ++i, hash >>= 16) {
    if (i % kColumnsPerHash == 0) hash = Mix(seed + i / kColumnsPerHash);
    const uint32_t noise = hash & 0xFFFF;
    weights[i] = type_ == ElementType::kBfloat16 ? RoundBits(weights[i], 16, noise)
                                                 : RoundToFloat16(weights[i], noise);
  }
}

}  // namespace paramd::server
