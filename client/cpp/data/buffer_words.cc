#include "client/cpp/data/buffer_words.h"

#include <cstdint>

#include "client/cpp/data/conversion.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::client {
namespace {

absl::Status CheckArraySize(const v1::TensorSpec& spec, const Dtype& type, size_t bytes) {
  if (bytes == ElementCount(ShapeOf(spec)) * type.bytes) return absl::OkStatus();
  const std::string found = bytes % type.bytes == 0
                                ? Count(static_cast<int64_t>(bytes / type.bytes), "element")
                                : Count(static_cast<int64_t>(bytes), "byte");
  return Invalid("tensor %s has shape %s, but the array given has %s", Quote(spec.name()),
                 FormatShape(ShapeOf(spec)), found);
}

bool AreWholeWords(std::span<const std::byte> bytes) {
  return (reinterpret_cast<uintptr_t>(bytes.data()) | bytes.size()) % sizeof(float) == 0;
}

}  // namespace

absl::StatusOr<BufferWords> BufferWords::Of(const JobLayout& layout, const std::vector<DenseIn>& in,
                                            const std::vector<DenseOut>& out, bool is_gradient) {
  BufferWords words(in, out);
  words.is_gradient_ = is_gradient;
  PARAMD_RETURN_IF_ERROR(words.ToWords(layout, in, words.own_in_));
  PARAMD_RETURN_IF_ERROR(words.ToWords(layout, out, words.own_out_));
  return words;
}

template <class Array>
absl::Status BufferWords::ToWords(const JobLayout& layout, const std::vector<Array>& arrays,
                                  std::optional<std::vector<Array>>& own) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    PARAMD_ASSIGN_OR_RETURN(const int index, layout.FindTensor(arrays[i].name));
    const v1::TensorSpec& spec = layout.spec().tensors(index);
    if (!spec.buffer() && arrays[i].typed.dtype.empty()) continue;
    if (arrays[i].shape) PARAMD_RETURN_IF_ERROR(layout.CheckShape(index, *arrays[i].shape));
    if (!own) own = arrays;
    PARAMD_RETURN_IF_ERROR(ToWords(spec, (*own)[i]));
    (*own)[i].typed = {};
  }
  return absl::OkStatus();
}

absl::Status BufferWords::ToWords(const v1::TensorSpec& spec, DenseIn& array) {
  if (is_gradient_ && spec.buffer()) {
    return Invalid("%s is a buffer, which takes no gradient; assign it instead",
                   Quote(spec.name()));
  }
  PARAMD_ASSIGN_OR_RETURN(const Dtype* given, FindDtype(array.typed.dtype));
  const std::span<const std::byte> bytes = BytesIn(array);
  PARAMD_RETURN_IF_ERROR(CheckArraySize(spec, *given, bytes.size()));
  if (spec.buffer()) *written_.Add() = spec;
  const Dtype& stored = DtypeOf(spec);
  if (given == &stored && AreWholeWords(bytes)) {
    array.values = {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
    return absl::OkStatus();
  }
  const std::span<float> words = words_.emplace_back(WordCount(spec));
  array.values = words;
  return Within(absl::StrFormat("%s is %s in the job", Quote(spec.name()), stored.name),
                Convert(*given, bytes, stored, std::as_writable_bytes(words), Rounding::kAny));
}

absl::Status BufferWords::ToWords(const v1::TensorSpec& spec, DenseOut& array) {
  PARAMD_ASSIGN_OR_RETURN(const Dtype* wanted, FindDtype(array.typed.dtype));
  const bool is_typed = !array.typed.dtype.empty();
  const Dtype& stored = DtypeOf(spec);
  // Checked now, since a write that pulls cannot be refused afterwards.
  if (is_typed ? wanted != &stored : stored.kind == Dtype::kComplex) {
    return Invalid("%s is %s in the job, and cannot be read into an array of %s",
                   Quote(spec.name()), stored.name, wanted->name);
  }
  const std::span<std::byte> bytes =
      is_typed ? array.typed.bytes : std::as_writable_bytes(array.values);
  PARAMD_RETURN_IF_ERROR(CheckArraySize(spec, *wanted, bytes.size()));
  if (wanted == &stored && AreWholeWords(bytes)) {
    array.values = {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
    return absl::OkStatus();
  }
  array.values = words_.emplace_back(WordCount(spec));
  const size_t stored_bytes = ElementCount(ShapeOf(spec)) * stored.bytes;
  deliveries_.push_back({&stored, std::as_bytes(array.values).first(stored_bytes), wanted, bytes});
  return absl::OkStatus();
}

absl::Status BufferWords::Deliver() const {
  for (const Delivery& one : deliveries_) {
    PARAMD_RETURN_IF_ERROR(
        Convert(*one.stored_type, one.stored, *one.wanted_type, one.wanted, Rounding::kAny));
  }
  return absl::OkStatus();
}

}  // namespace paramd::client
