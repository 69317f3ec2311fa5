#include "common/wire/compression.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "common/base/status.h"
#include "common/wire/bit_stream.h"
#include "common/wire/cloned.h"

namespace paramd {
namespace {

struct CompressedHeader {
  uint16_t last_index = 0;
  uint8_t bits = 0;
  uint8_t is_top_k = 0;
};

constexpr size_t kScaledGroup = 64;
constexpr size_t kHalfGroup = kScaledGroup / 2;
constexpr size_t kScaleBytes = 2;
// Smaller values wait in their residual, so no result depends on how a thread treats denormals.
constexpr float kLeastSent = 0x1p-100F;

// Magnitudes order as these do, with NaN above infinity.
int32_t MagnitudeBits(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }
float FromBfloat16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }
uint16_t Bfloat16Above(float value) { return (std::bit_cast<uint32_t>(value) + 0xFFFF) >> 16; }
uint16_t Bfloat16Below(float value) { return std::bit_cast<uint32_t>(value) >> 16; }

// Without a call, so that loops vectorise.
int Rounded(float small) {
  constexpr float kWhole = 0x1.8p23F;
  return static_cast<int>((small + kWhole) - kWhole);
}

float LargestOf(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, MagnitudeBits(value));
  return std::bit_cast<float>(largest);
}

size_t ScaledGroupBytes(int bits) { return kScaleBytes + kScaledGroup * bits / 8; }
size_t ScaledGroups(size_t elements) { return (elements + kScaledGroup - 1) / kScaledGroup; }

void PackGroup(const float* __restrict from, int bits, uint8_t* __restrict to) {
  const float largest = LargestOf({from, kScaledGroup});
  if (largest < kLeastSent) return;
  const uint16_t scale = Bfloat16Above(largest / static_cast<float>((1 << (bits - 1)) - 1));
  std::memcpy(to, &scale, kScaleBytes);
  to += kScaleBytes;
  const float inverse = 1 / FromBfloat16(scale);
  if (bits == 8) {
    for (size_t i = 0; i < kScaledGroup; ++i) to[i] = Rounded(from[i] * inverse) + 128;
    return;
  }
  for (size_t i = 0; i < kHalfGroup; ++i) {
    to[i] = (Rounded(from[i] * inverse) + 8) | (Rounded(from[kHalfGroup + i] * inverse) + 8) << 4;
  }
}

PARAMD_CLONED void PackGroups(std::span<const float> values, int bits, uint8_t* to) {
  for (; values.size() >= kScaledGroup; to += ScaledGroupBytes(bits)) {
    PackGroup(values.data(), bits, to);
    values = values.subspan(kScaledGroup);
  }
  if (values.empty()) return;
  std::array<float, kScaledGroup> padded{};
  std::ranges::copy(values, padded.begin());
  PackGroup(padded.data(), bits, to);
}

PARAMD_CLONED void UnpackGroups(const uint8_t* __restrict from, int bits, size_t groups,
                                float* __restrict to) {
  for (; groups > 0; --groups, from += ScaledGroupBytes(bits), to += kScaledGroup) {
    const float scale = FromBfloat16(from[0] | from[1] << 8);
    const uint8_t* codes = from + kScaleBytes;
    if (bits == 8) {
      for (size_t i = 0; i < kScaledGroup; ++i) to[i] = static_cast<float>(codes[i] - 128) * scale;
      continue;
    }
    for (size_t i = 0; i < kHalfGroup; ++i) {
      to[i] = static_cast<float>((codes[i] & 15) - 8) * scale;
      to[kHalfGroup + i] = static_cast<float>((codes[i] >> 4) - 8) * scale;
    }
  }
}

// At least `count` of the values reach it, and few more. It spares the selection most of its work.
PARAMD_CLONED int32_t BoundOfLargest(std::span<const float> values, size_t count) {
  const size_t columns = std::min(4 * count, values.size());
  std::array<int32_t, kTopKGroup> largest;
  std::fill_n(largest.begin(), columns, MagnitudeBits(kLeastSent));
  for (size_t row = 0; row < values.size(); row += columns) {
    const size_t width = std::min(columns, values.size() - row);
    for (size_t i = 0; i < width; ++i)
      largest[i] = std::max(largest[i], MagnitudeBits(values[row + i]));
  }
  std::nth_element(largest.begin(), largest.begin() + count - 1, largest.begin() + columns,
                   std::greater());
  return largest[count - 1];
}

// In ascending order. Of equal magnitudes the first win.
void FindLargest(std::span<const float> values, size_t count, std::vector<uint16_t>& indices) {
  const int32_t bound = BoundOfLargest(values, count);
  indices.clear();
  for (size_t i = 0; i < values.size(); ++i) {
    if (MagnitudeBits(values[i]) >= bound) indices.push_back(i);
  }
  if (indices.size() <= count) return;
  const auto rank = [&](uint16_t i) { return std::pair(-MagnitudeBits(values[i]), i); };
  std::ranges::nth_element(indices, indices.begin() + static_cast<int>(count), {}, rank);
  indices.resize(count);
  std::ranges::sort(indices);
}

// The lowest and the highest magnitude that a group's codes stand for.
std::pair<float, float> ChooseLevels(std::span<const float> magnitudes, int bits) {
  const auto [least, most] = std::ranges::minmax(magnitudes);
  if (bits > 2) return {least, most};
  // With only two levels, the means below and above the mean have far less error.
  double sum = 0;
  for (const float magnitude : magnitudes) sum += magnitude;
  const double mean = sum / static_cast<double>(magnitudes.size());
  std::array<double, 2> sums{};
  std::array<int, 2> counts{};
  for (const float magnitude : magnitudes) {
    const int side = magnitude > mean ? 1 : 0;
    sums[side] += magnitude;
    ++counts[side];
  }
  if (counts[0] == 0 || counts[1] == 0) return {least, most};
  return {sums[0] / counts[0], sums[1] / counts[1]};
}

int GapBits(size_t elements, size_t count) {
  return static_cast<int>(std::bit_width(elements / count)) - 1;
}
int HighestCode(int bits) { return (1 << (bits - 1)) - 1; }

void PackTopK(std::span<const float> values, const v1::Codec& codec, BitWriter& to) {
  std::vector<uint16_t> indices;
  FindLargest(values, (values.size() * codec.keep() + kTopKGroup - 1) / kTopKGroup, indices);
  to.Write(indices.size(), 16);
  if (indices.empty()) return;
  std::vector<float> magnitudes(indices.size());
  std::ranges::transform(indices, magnitudes.begin(), [&](int i) { return std::abs(values[i]); });
  const auto [least, most] = ChooseLevels(magnitudes, codec.bits());
  to.Write(Bfloat16Below(least), 16);
  to.Write(Bfloat16Below(most), 16);
  const float low = FromBfloat16(Bfloat16Below(least));
  const float range = FromBfloat16(Bfloat16Below(most)) - low;
  const auto highest = static_cast<float>(HighestCode(codec.bits()));

  const int gap_bits = GapBits(values.size(), indices.size());
  for (uint32_t next = 0; const uint32_t index : indices) {
    const uint32_t gap = index - std::exchange(next, index + 1);
    for (uint32_t ones = gap >> gap_bits; ones > 0; --ones) to.Write(1, 1);
    to.Write(0, 1);
    to.Write(gap & ((1U << gap_bits) - 1), gap_bits);
    const float share = range > 0 ? (std::abs(values[index]) - low) / range : 0;
    to.Write(values[index] < 0 ? 1 : 0, 1);
    to.Write(Rounded(std::clamp(share, 0.0F, 1.0F) * highest), codec.bits() - 1);
  }
  to.FillByte();
}

absl::Status UnpackTopK(BitReader& from, int bits, std::span<float> values) {
  const size_t count = from.Read(16);
  if (count == 0) return absl::OkStatus();
  if (count > values.size()) return Invalid("a group of %d keeps %d", values.size(), count);
  const float low = FromBfloat16(from.Read(16));
  const float high = FromBfloat16(from.Read(16));
  const float spacing = (high - low) / static_cast<float>(HighestCode(bits));
  const int gap_bits = GapBits(values.size(), count);
  for (size_t left = count, index = 0; left > 0; --left, ++index) {
    while (index < values.size() && from.Read(1) == 1) index += size_t{1} << gap_bits;
    index += from.Read(gap_bits);
    if (index >= values.size()) return Invalid("an index is beyond its group of %d", values.size());
    const bool is_negative = from.Read(1) == 1;
    const float magnitude = low + spacing * static_cast<float>(from.Read(bits - 1));
    values[index] = is_negative ? -magnitude : magnitude;
  }
  from.SkipRestOfByte();
  return absl::OkStatus();
}

absl::Status CheckBits(int bits, bool is_top_k) {
  if (bits == 4 || bits == 8 || (bits == 2 && is_top_k)) return absl::OkStatus();
  return Invalid("a value has 4 or 8 bits, or 2 with top-k, but these have %d", bits);
}

absl::Status WrongSize(size_t elements, size_t needed, size_t given) {
  return Invalid("%d elements need %d bytes after their header, but have %d", elements, needed,
                 given);
}

template <class Element>
std::span<Element> TopKGroupAt(std::span<Element> values, size_t first) {
  return values.subspan(first, std::min<size_t>(kTopKGroup, values.size() - first));
}

}  // namespace

PARAMD_CLONED float LargestMagnitude(std::span<const float> values) { return LargestOf(values); }

absl::Status CheckCodec(const v1::Codec& codec) {
  if (codec.keep() < 0 || codec.keep() > kTopKGroup) {
    return Invalid("top-k keeps 1 to %d of each group, not %d", kTopKGroup, codec.keep());
  }
  return CheckBits(codec.bits(), codec.keep() > 0);
}

std::string Compress(std::span<const float> values, const v1::Codec& codec) {
  const CompressedHeader header{static_cast<uint16_t>(values.size() - 1),
                                static_cast<uint8_t>(codec.bits()),
                                static_cast<uint8_t>(codec.keep() > 0)};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof(header));
  if (LargestMagnitude(values) < kLeastSent) return bytes;
  if (codec.keep() == 0) {
    bytes.resize(sizeof(header) + ScaledGroups(values.size()) * ScaledGroupBytes(codec.bits()));
    PackGroups(values, codec.bits(), reinterpret_cast<uint8_t*>(&bytes[sizeof(header)]));
    return bytes;
  }
  BitWriter writer(bytes);
  for (size_t first = 0; first < values.size(); first += kTopKGroup)
    PackTopK(TopKGroupAt(values, first), codec, writer);
  return bytes;
}

absl::Status Decompress(std::string_view bytes, std::vector<float>& values) {
  CompressedHeader header;
  if (bytes.size() < sizeof(header)) return Invalid("%d bytes hold no header", bytes.size());
  std::memcpy(&header, bytes.data(), sizeof(header));
  bytes.remove_prefix(sizeof(header));
  if (header.is_top_k > 1) return Invalid("%d is no known format", header.is_top_k);
  PARAMD_RETURN_IF_ERROR(CheckBits(header.bits, header.is_top_k == 1));
  const size_t elements = size_t{header.last_index} + 1;

  if (header.is_top_k == 0 && !bytes.empty()) {
    const size_t groups = ScaledGroups(elements);
    const size_t needed = groups * ScaledGroupBytes(header.bits);
    if (bytes.size() != needed) return WrongSize(elements, needed, bytes.size());
    values.resize(groups * kScaledGroup);
    UnpackGroups(reinterpret_cast<const uint8_t*>(bytes.data()), header.bits, groups,
                 values.data());
    values.resize(elements);
    return absl::OkStatus();
  }
  values.assign(elements, 0);
  if (bytes.empty()) return absl::OkStatus();
  BitReader reader(bytes);
  for (size_t first = 0; first < elements; first += kTopKGroup)
    PARAMD_RETURN_IF_ERROR(UnpackTopK(reader, header.bits, TopKGroupAt(std::span(values), first)));
  if (reader.bytes_taken() == bytes.size()) return absl::OkStatus();
  return WrongSize(elements, reader.bytes_taken(), bytes.size());
}

}  // namespace paramd
