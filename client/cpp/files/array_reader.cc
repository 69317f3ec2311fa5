#include "client/cpp/files/array_reader.h"

#include <vector>

#include "client/cpp/data/conversion.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/element_codec.h"

namespace paramd::client {

absl::Status ReadAsFloats(const File& file, const safetensors::Array& array, int64_t first,
                          std::span<float> to) {
  const Dtype* type = safetensors::DtypeNamed(array.dtype);
  if (type == nullptr) return Invalid("paramd cannot read the type %s", Quote(array.dtype));
  const int64_t offset = array.offset + first * static_cast<int64_t>(type->bytes);
  if (type->is_float32()) return file.ReadAt(offset, to.data(), to.size_bytes());
  std::vector<std::byte> stored(to.size() * type->bytes);
  PARAMD_RETURN_IF_ERROR(file.ReadAt(offset, stored.data(), stored.size()));
  // The usual types of large files take the quick way.
  if (array.dtype == "F16" || array.dtype == "BF16") {
    DecodeElements(stored.data(),
                   array.dtype == "F16" ? ElementType::kFloat16 : ElementType::kBfloat16, to);
    return absl::OkStatus();
  }
  return Convert(*type, stored, Float32Dtype(), std::as_writable_bytes(to), Rounding::kOfFloats);
}

}  // namespace paramd::client
