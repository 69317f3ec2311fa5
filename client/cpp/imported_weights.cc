#include "client/cpp/imported_weights.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "client/cpp/weight_files.h"
#include "nlohmann/json.hpp"
#include "proto/element_codec.h"
#include "proto/job_layout.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::client {
namespace {

using Json = nlohmann::json;

// Small beside any shard's memory limit.
constexpr int64_t kBatchFloats = int64_t{1} << 20;

template <class Item>
absl::Status ReadAs(const File& file, int64_t offset, std::span<float> to) {
  std::vector<Item> items(to.size());
  PARAMD_RETURN_IF_ERROR(file.ReadAt(offset, items.data(), items.size() * sizeof(Item)));
  std::transform(items.begin(), items.end(), to.begin(),
                 [](Item item) { return static_cast<float>(item); });
  return absl::OkStatus();
}

absl::Status ReadFloats(const File& file, const safetensors::Array& array, int64_t first,
                        std::span<float> to) {
  const std::string& dtype = array.dtype;
  const int64_t offset = array.offset + first * safetensors::BytesOf(dtype);
  if (dtype == "F32") return file.ReadAt(offset, to.data(), to.size_bytes());
  if (dtype == "F64") return ReadAs<double>(file, offset, to);
  if (dtype == "I64") return ReadAs<int64_t>(file, offset, to);
  if (dtype == "I32") return ReadAs<int32_t>(file, offset, to);
  if (dtype == "U8" || dtype == "BOOL") return ReadAs<uint8_t>(file, offset, to);
  if (dtype != "F16" && dtype != "BF16")
    return Invalid("paramd cannot read the type %s", Quote(dtype));
  std::vector<uint16_t> halves(to.size());
  PARAMD_RETURN_IF_ERROR(file.ReadAt(offset, halves.data(), halves.size() * sizeof(uint16_t)));
  DecodeElements(halves.data(), dtype == "F16" ? ElementType::kFloat16 : ElementType::kBfloat16,
                 to);
  return absl::OkStatus();
}

// The user's file is at fault, not the cluster.
absl::Status AsInvalid(const absl::Status& status) {
  return status.ok() ? status : absl::InvalidArgumentError(status.message());
}

}  // namespace

absl::Status ImportedWeights::Open(const Path& path) {
  if (path.string().ends_with(kIndexSuffix)) return AsInvalid(OpenIndex(path));
  std::error_code unreadable;
  const Path main_file =
      std::filesystem::is_directory(path, unreadable) ? MainFileAt(path / "") : path;
  const bool is_split = !Exists(main_file) && Exists(IndexOf(main_file));
  return AsInvalid(is_split ? OpenIndex(IndexOf(main_file)) : OpenFile(main_file));
}

absl::Status ImportedWeights::OpenIndex(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path));
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || !json.contains("weight_map")) {
    return Invalid("%s is not a JSON object with a 'weight_map'", QuotePath(path));
  }
  std::set<std::string> names;
  for (const Json& name : json["weight_map"]) {
    if (!name.is_string())
      return Invalid("the 'weight_map' of %s must hold file names", QuotePath(path));
    names.insert(name.get<std::string>());
  }
  for (const std::string& name : names) {
    PARAMD_RETURN_IF_ERROR(OpenFile(path.parent_path() / Path(name).filename()));
  }
  return absl::OkStatus();
}

absl::Status ImportedWeights::OpenFile(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(File opened, File::Open(path));
  const File& file = files_.emplace_back(std::move(opened));
  PARAMD_ASSIGN_OR_RETURN(safetensors::Header header, safetensors::Header::Read(file));
  for (auto& [name, array] : header.arrays) {
    if (safetensors::BytesOf(array.dtype) == 0) {
      return Invalid("%s in %s has the type %s, which paramd cannot read", Quote(name),
                     QuotePath(path), Quote(array.dtype));
    }
    if (!arrays_.emplace(name, Stored{&file, std::move(array)}).second) {
      return Invalid("%s is in %s and in another file too", Quote(name), QuotePath(path));
    }
  }
  const Json buffers =
      Json::parse(header.metadata[kBuffersKey], nullptr, /*allow_exceptions=*/false);
  for (const Json& name : buffers) {
    if (name.is_string()) buffers_.insert(name.get<std::string>());
  }
  return absl::OkStatus();
}

void ImportedWeights::FindTables(const ConfigMap& declared) {
  std::vector<std::string> taken;
  for (const auto& [key, stored] : arrays_) {
    if (stored.array.shape.size() != 2) continue;
    if (declared.fields().contains(key)) {
      parts_.push_back({key, std::nullopt, stored});
      taken.push_back(key);
      continue;
    }
    // "users.rows" or "users.rows.3", beside "users.ids" or "users.ids.3".
    const size_t at = key.rfind(".rows");
    if (at == std::string::npos) continue;
    const auto ids =
        arrays_.find(key.substr(0, at) + ".ids" + key.substr(at + sizeof(".rows") - 1));
    if (ids == arrays_.end() || ids->second.array.dtype != "I64" ||
        ids->second.array.shape != Shape{stored.array.shape[0]}) {
      continue;
    }
    parts_.push_back({key.substr(0, at), ids->second, stored});
    taken.insert(taken.end(), {key, ids->first});
  }
  for (const std::string& key : taken) arrays_.erase(key);
}

absl::Status ImportedWeights::AddTensor(const std::string& name, const Stored& stored,
                                        std::vector<NewTensor>& dense) {
  std::vector<float>& values = values_.emplace_back(ElementCount(stored.array.shape));
  PARAMD_RETURN_IF_ERROR(Within(Quote(name), ReadFloats(*stored.file, stored.array, 0, values)));
  const auto given = std::find_if(dense.begin(), dense.end(),
                                  [&](const NewTensor& one) { return one.name == name; });
  if (given == dense.end()) {
    const bool is_real = stored.array.dtype.find('F') != std::string::npos;
    dense.push_back({name, stored.array.shape, values, buffers_.contains(name) || !is_real});
  } else if (given->shape == stored.array.shape) {
    given->values = values;
  } else {
    return Invalid("tensor %s has shape %s, but %s in %s", Quote(name), FormatShape(given->shape),
                   FormatShape(stored.array.shape), QuotePath(stored.file->path()));
  }
  return absl::OkStatus();
}

absl::Status ImportedWeights::AddTo(ConfigMap& form, std::vector<NewTensor>& dense) {
  ConfigValue& declared = (*form.mutable_fields())["tables"];
  // The configuration's own reader says what is wrong with it.
  if (declared.kind_case() > ConfigValue::kNullValue && !declared.has_struct_value()) {
    return absl::OkStatus();
  }
  auto& tables = *declared.mutable_struct_value()->mutable_fields();
  FindTables(declared.struct_value());
  for (const TablePart& part : parts_) {
    const auto dim = static_cast<double>(part.rows.array.shape[1]);
    if (!tables.contains(part.table)) {
      (*tables[part.table].mutable_struct_value()->mutable_fields())["dim"].set_number_value(dim);
    }
    ConfigReader reader(tables[part.table].struct_value(), "");
    reader.Alias("embedding_dim", "dim");
    if (const double given = reader.Number("dim", dim); given != dim) {
      return Invalid("table %s has rows of width %g, but of width %g in %s", Quote(part.table),
                     given, dim, QuotePath(part.rows.file->path()));
    }
  }
  for (const auto& [name, stored] : arrays_) PARAMD_RETURN_IF_ERROR(AddTensor(name, stored, dense));
  return absl::OkStatus();
}

absl::Status ImportedWeights::ForEachBatch(
    const std::function<absl::Status(const RowsIn&)>& take) const {
  std::vector<int64_t> ids;
  std::vector<float> values;
  for (const TablePart& part : parts_) {
    const int64_t rows = part.rows.array.shape[0];
    const int64_t dim = part.rows.array.shape[1];
    const int64_t most = kBatchFloats / (dim + 2) + 1;
    for (int64_t first = 0; first < rows; first += most) {
      ids.resize(std::min(most, rows - first));
      values.resize(ids.size() * dim);
      std::iota(ids.begin(), ids.end(), first);
      if (part.ids) {
        PARAMD_RETURN_IF_ERROR(
            part.ids->file->ReadAt(part.ids->array.offset + first * int64_t{sizeof(int64_t)},
                                   ids.data(), ids.size() * sizeof(int64_t)));
      }
      PARAMD_RETURN_IF_ERROR(ReadFloats(*part.rows.file, part.rows.array, first * dim, values));
      PARAMD_RETURN_IF_ERROR(take({part.table, ids, values}));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd::client
