#pragma once

#include <bit>
#include <cstddef>
#include <span>

// Converts between float32 and the element formats of the wire. Bytes need no alignment.
namespace paramd {

static_assert(std::endian::native == std::endian::little, "the wire format is copied as it is");

enum class ElementType { kFloat32, kBfloat16, kFloat16 };

constexpr size_t ElementBytes(ElementType type) { return type == ElementType::kFloat32 ? 4 : 2; }

// Rounds to the nearest value, ties to even. What is too large for float16 becomes infinite.
void EncodeElements(std::span<const float> from, ElementType type, void* to);

// Widens elements and multiplies them by `scale`, in one pass. Returns the largest magnitude
// before scaling, which is NaN if any element is. With a scale of 1 every bit is kept; with any
// other, denormals count as zero. It reads each byte once, so what it checks is what it stores.
float DecodeElements(const void* from, ElementType type, std::span<float> to, float scale = 1);

}  // namespace paramd
