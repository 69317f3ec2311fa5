#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/status.h"
#include "common/form/job_layout.h"
#include "common/wire/element_codec.h"
#include "common/wire/scattered_bytes.h"
#include "paramd/v1/data.pb.h"

// Reads the fields of data.proto's messages.
namespace paramd {

// An upper bound on the bytes that a Tensor or Rows message adds around its name and data.
inline constexpr size_t kPieceOverheadBytes = 48;

inline absl::StatusOr<ElementType> ElementTypeOf(v1::DataType type) {
  switch (type) {
    case v1::DATA_TYPE_UNSPECIFIED:
    case v1::DATA_TYPE_FLOAT32:
    case v1::DATA_TYPE_WORDS:
      return ElementType::kFloat32;
    case v1::DATA_TYPE_BFLOAT16:
      return ElementType::kBfloat16;
    case v1::DATA_TYPE_FLOAT16:
      return ElementType::kFloat16;
    case v1::DATA_TYPE_COMPRESSED:
      return Invalid("the compressed data type is only for a push's dense gradients");
    default:
      return Invalid("unknown data type %d", static_cast<int>(type));
  }
}

inline v1::DataType DataTypeOf(ElementType type) {
  if (type == ElementType::kBfloat16) return v1::DATA_TYPE_BFLOAT16;
  return type == ElementType::kFloat16 ? v1::DATA_TYPE_FLOAT16 : v1::DATA_TYPE_FLOAT32;
}

// Says in a piece of an answer how its tensor is stored, if that is not as float32.
inline void LabelWords(const v1::TensorSpec& tensor, v1::Tensor& piece) {
  piece.clear_dtype();
  if (DtypeOf(tensor).is_float32()) return;
  piece.set_type(v1::DATA_TYPE_WORDS);
  piece.set_dtype(tensor.dtype());
}

// How many items of `item_bytes` each are in `bytes`.
inline absl::StatusOr<int64_t> CountItems(const ScatteredBytes& bytes, size_t item_bytes,
                                          const char* items) {
  if (bytes.size() % item_bytes != 0) {
    return Invalid("%d bytes are not a whole number of %d-byte %s", bytes.size(), item_bytes,
                   items);
  }
  return static_cast<int64_t>(bytes.size() / item_bytes);
}

inline int64_t IdAt(const std::string& ids, int64_t index) {
  int64_t id = 0;
  std::memcpy(&id, ids.data() + index * sizeof(id), sizeof(id));
  return id;
}

}  // namespace paramd
