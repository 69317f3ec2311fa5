#include "common/form/safetensors.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/job_layout.h"
#include "nlohmann/json.hpp"

namespace paramd::safetensors {
namespace {

using Json = nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(uint64_t);
// The format's own limit.
constexpr int64_t kMaxHeaderBytes = 100'000'000;

std::optional<std::vector<int64_t>> SizesIn(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) return std::nullopt;
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

std::optional<Array> ReadArray(const Json& entry, int64_t data_start, int64_t file_bytes) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    return std::nullopt;
  }
  const auto shape = SizesIn(entry, "shape");
  const auto ends = SizesIn(entry, "data_offsets");
  if (!shape || !ends || ends->size() != 2 || ends->front() > ends->back() ||
      ends->back() > file_bytes - data_start) {
    return std::nullopt;
  }
  Array array{entry["dtype"], *shape, data_start + ends->front(), ends->back() - ends->front()};
  // Empty axes are passed over, so that no partial product of the shape can overflow later.
  int64_t bytes = std::max<int64_t>(BytesOf(array.dtype), 1);
  for (const int64_t extent : array.shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) return std::nullopt;
  }
  if (BytesOf(array.dtype) > 0 && ElementCount(array.shape) * BytesOf(array.dtype) != array.bytes) {
    return std::nullopt;
  }
  return array;
}

}  // namespace

const Dtype* DtypeNamed(const std::string& dtype) {
  for (const Dtype& type : AllDtypes()) {
    if (!dtype.empty() && dtype == type.in_safetensors) return &type;
  }
  return nullptr;
}

int64_t BytesOf(const std::string& dtype) {
  const Dtype* type = DtypeNamed(dtype);
  return type == nullptr ? 0 : static_cast<int64_t>(type->bytes);
}

std::string Header::LayOut() {
  Json json = Json::object();
  if (!metadata.empty()) json[kMetadataKey] = metadata;
  int64_t end = 0;
  // The widest first, which aligns every array without a gap.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (auto& [name, array] : arrays) {
      if (BytesOf(array.dtype) != width) continue;
      array.offset = end;
      array.bytes = ElementCount(array.shape) * width;
      end += array.bytes;
      json[name] = {
          {"dtype", array.dtype}, {"shape", array.shape}, {"data_offsets", {array.offset, end}}};
    }
  }
  std::string start = std::string(kLengthBytes, '\0') + json.dump();
  start.resize((start.size() + 7) / 8 * 8, ' ');
  const uint64_t length = start.size() - kLengthBytes;
  std::memcpy(start.data(), &length, kLengthBytes);
  for (auto& [name, array] : arrays) array.offset += std::ssize(start);
  return start;
}

absl::StatusOr<Header> Header::Read(const OpenFile& file) {
  const auto broken = [&](const std::string& fault) {
    return absl::DataLossError(QuotePath(file.path()) +
                               " is not a whole safetensors file: " + fault);
  };
  PARAMD_ASSIGN_OR_RETURN(const int64_t file_bytes, file.Size());
  int64_t length = -1;
  if (file_bytes >= kLengthBytes) PARAMD_RETURN_IF_ERROR(file.ReadAt(0, &length, kLengthBytes));
  if (length < 0 || length > std::min(kMaxHeaderBytes, file_bytes - kLengthBytes)) {
    return broken("it does not start with the length of its header");
  }
  std::string text(length, '\0');
  PARAMD_RETURN_IF_ERROR(file.ReadAt(kLengthBytes, text.data(), text.size()));
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return broken("its header is not a JSON object");

  Header header;
  for (const auto& [name, entry] : json.items()) {
    if (name == kMetadataKey) {
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) header.metadata[key] = value;
      }
      continue;
    }
    std::optional<Array> array = ReadArray(entry, kLengthBytes + length, file_bytes);
    if (!array) return broken("the array " + Quote(name) + " does not fit its shape or the file");
    header.arrays[name] = *std::move(array);
  }
  return header;
}

}  // namespace paramd::safetensors
