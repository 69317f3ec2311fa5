#pragma once

#include <span>
#include <utility>
#include <vector>

#include "nanobind/ndarray.h"
#include "paramd/types.h"

// Between NumPy's arrays and the client's spans and vectors.
namespace paramd::python {

namespace nb = nanobind;

template <class Element>
using Array = nb::ndarray<Element, nb::c_contig, nb::device::cpu>;

template <class Element>
std::span<Element> SpanOf(const Array<Element>& array) {
  return {array.data(), array.size()};
}

template <class Element>
Shape ShapeOf(const Array<Element>& array) {
  return {array.shape_ptr(), array.shape_ptr() + array.ndim()};
}

template <class Element>
nb::ndarray<nb::numpy, Element> Owning(std::vector<Element> elements) {
  auto* const kept = new std::vector<Element>(std::move(elements));
  const nb::capsule owner(
      kept, [](void* vector) noexcept { delete static_cast<std::vector<Element>*>(vector); });
  return {kept->data(), {kept->size()}, owner};
}

}  // namespace paramd::python
