#include "client/cpp/files/imported_weights.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/data/conversion.h"
#include "client/cpp/files/array_reader.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"
#include "common/form/job_layout.h"
#include "nlohmann/json.hpp"

namespace paramd::client {
namespace {

// Small beside any shard's memory limit.
constexpr int64_t kBatchFloats = int64_t{1} << 20;

// The entry that `key` names in any spelling, which is made if need be.
ConfigValue& EntryOf(ConfigMap& map, const std::string& key) {
  for (auto& [written, value] : *map.mutable_fields()) {
    if (FoldSpelling(written) == key) return value;
  }
  return (*map.mutable_fields())[key];
}

bool IsGiven(const ConfigValue& value) { return value.kind_case() > ConfigValue::kNullValue; }

ConfigValue InitOf(const v1::TableSpec& table) {
  v1::JobSpec spec;
  *spec.add_tables() = table;
  const ConfigMap form = WriteJobForm(spec);
  const ConfigMap& tables = form.fields().at("tables").struct_value();
  return tables.fields().at(table.name()).struct_value().fields().at("init");
}

// A key counts as an initial value, so that of the files wins.
void TakeKey(const v1::Initializer& recorded, ConfigValue& init) {
  if (init.kind_case() == ConfigValue::kStringValue) {
    const ConfigValue type = init;
    EntryOf(*init.mutable_struct_value(), "type") = type;
  }
  if (!init.has_struct_value()) return;
  init.mutable_struct_value()->mutable_fields()->erase("key");
  if (!recorded.has_key()) return;
  EntryOf(*init.mutable_struct_value(), "key").set_string_value(std::to_string(recorded.key()));
}

std::string DescribeInitialRows(const v1::TableSpec& table, uint64_t seed) {
  const std::string init = "init " + ConfigToJson(InitOf(table).struct_value());
  const bool needs_seed = !table.init().has_zeros() && !table.init().has_key();
  return !needs_seed ? init : absl::StrFormat("%s and seed %d", init, seed);
}

// Masks hide positions with -inf or the type's lowest value, which no weight can have.
bool IsMask(std::span<const float> values) {
  return std::ranges::any_of(values, [](float value) { return value < -kMaxMagnitude; }) &&
         std::ranges::all_of(values, [](float value) { return value <= kMaxMagnitude; });
}

// Gives an array that kDtypesKey lists the shape and the type's name that it stands for. Null if it
// cannot be of that type.
const Dtype* UnfoldBytes(const nlohmann::json& dtype, safetensors::Array& array) {
  if (!dtype.is_string() || array.dtype != "U8" || array.shape.empty()) return nullptr;
  array.dtype = dtype.get<std::string>();
  const Dtype* type = FindDtype(array.dtype).value_or(nullptr);
  if (type == nullptr || array.shape.back() != static_cast<int64_t>(type->bytes)) return nullptr;
  array.shape.pop_back();
  return type;
}

}  // namespace

absl::Status ImportedWeights::Open(const Path& path,
                                   const std::map<std::string, std::string>& names) {
  const absl::Status status = [&] {
    PARAMD_ASSIGN_OR_RETURN(files_, OpenWeightFiles(path));
    for (WeightFile& file : files_) PARAMD_RETURN_IF_ERROR(Take(file));
    PairIdsWithRows();
    return Rename(names);
  }();
  // The user's file is at fault, not the cluster.
  return WithCode(status, absl::StatusCode::kInvalidArgument);
}

absl::Status ImportedWeights::Take(WeightFile& file) {
  const std::string path = QuotePath(file.file.path());
  if (!MetadataOf(file, kSinceKey).empty()) {
    return Invalid(
        "%s is a delta: it holds only what changed since an earlier export, and a job must start "
        "from a whole one",
        path);
  }
  const auto dtypes =
      nlohmann::json::parse(file.header.metadata[kDtypesKey], nullptr, /*allow_exceptions=*/false);
  for (auto& [name, array] : file.header.arrays) {
    const Dtype* type = safetensors::DtypeNamed(array.dtype);
    if (dtypes.contains(name)) type = UnfoldBytes(dtypes[name], array);
    if (type == nullptr) {
      return Invalid("%s in %s has the type %s, which paramd cannot read", Quote(name), path,
                     Quote(array.dtype));
    }
    if (!arrays_.emplace(name, Stored{&file.file, std::move(array), type}).second) {
      return Invalid("%s is in %s and in another file too", Quote(name), path);
    }
  }
  const auto buffers =
      nlohmann::json::parse(file.header.metadata[kBuffersKey], nullptr, /*allow_exceptions=*/false);
  for (const nlohmann::json& name : buffers) {
    if (name.is_string()) buffers_.insert(name.get<std::string>());
  }
  const absl::StatusOr<ConfigMap> form = ParseConfigJson(file.header.metadata[kInitialRowsKey]);
  const absl::StatusOr<v1::JobSpec> recorded = form.ok() ? ReadJobForm(*form) : form.status();
  PARAMD_RETURN_IF_ERROR(Within(Quote(kInitialRowsKey) + " in " + path, recorded.status()));
  recorded_ = *recorded;
  return absl::OkStatus();
}

absl::Status ImportedWeights::Rename(const std::map<std::string, std::string>& names) {
  const auto bits_of = [](const Stored& stored) -> absl::StatusOr<std::string> {
    std::string bytes(stored.array.bytes, '\0');
    PARAMD_RETURN_IF_ERROR(stored.file->ReadAt(stored.array.offset, bytes.data(), bytes.size()));
    return bytes;
  };
  std::map<std::string, Stored> renamed;
  for (const auto& [name, stored] : arrays_) {
    const std::string& target = names.contains(name) ? names.at(name) : name;
    if (names.contains(name) && target.empty()) continue;
    const auto [entry, is_new] = renamed.emplace(target, stored);
    if (buffers_.contains(name)) buffers_.insert(target);
    if (is_new) continue;
    PARAMD_ASSIGN_OR_RETURN(const std::string first, bits_of(entry->second));
    PARAMD_ASSIGN_OR_RETURN(const std::string second, bits_of(stored));
    if (first == second) continue;
    return Invalid("%s has several names in the files, among them %s, and their values differ",
                   Quote(target), Quote(name));
  }
  arrays_ = std::move(renamed);
  return absl::OkStatus();
}

void ImportedWeights::PairIdsWithRows() {
  std::vector<std::string> taken;
  for (const auto& [key, stored] : arrays_) {
    // "users.rows" or "users.rows.3", beside "users.ids" or "users.ids.3". In int8, ".codes" and
    // ".scales" stand for ".rows".
    const bool has_codes = stored.array.dtype == "I8" && key.rfind(".codes") != std::string::npos;
    const std::string kind = has_codes ? ".codes" : ".rows";
    const size_t at = key.rfind(kind);
    if (stored.array.shape.size() != 2 || at == std::string::npos) continue;
    const std::string table = key.substr(0, at);
    const std::string number = key.substr(at + kind.size());
    const Shape one_each{stored.array.shape[0]};
    const auto column = [&](const char* name) {
      const auto found = arrays_.find(absl::StrCat(table, name, number));
      return found != arrays_.end() && found->second.array.shape == one_each ? &*found : nullptr;
    };
    const auto* ids = column(".ids");
    const auto* scales = column(".scales");
    if (ids == nullptr || (has_codes && scales == nullptr) ||
        (ids->second.array.dtype != "I64" && ids->second.array.dtype != "U64")) {
      continue;
    }
    parts_.push_back({table, ids->second, stored});
    taken.insert(taken.end(), {key, ids->first});
    if (!has_codes) continue;
    parts_.back().scales = scales->second;
    taken.push_back(scales->first);
  }
  for (const std::string& key : taken) arrays_.erase(key);
}

const v1::TableSpec* ImportedWeights::Recorded(const std::string& table) const {
  const auto& tables = recorded_.tables();
  const auto found = std::find_if(tables.begin(), tables.end(), [&](const v1::TableSpec& one) {
    return one.name() == table && one.has_init();
  });
  return found == tables.end() ? nullptr : &*found;
}

std::vector<StoredWeights> ImportedWeights::List() const {
  std::map<std::string, Shape> tables;
  for (const TablePart& part : parts_) {
    const Shape& shape = part.rows.array.shape;
    tables.emplace(part.table, Shape{0, shape[1]}).first->second[0] += shape[0];
  }
  std::vector<StoredWeights> list;
  list.reserve(arrays_.size() + tables.size());
  for (const auto& [name, stored] : arrays_) {
    list.push_back({.name = name, .shape = stored.array.shape, .buffer = buffers_.contains(name)});
  }
  for (const auto& [name, shape] : tables) {
    list.push_back({name, shape, /*table=*/true, Recorded(name) != nullptr});
  }
  return list;
}

absl::Status ImportedWeights::AddTensor(const std::string& name, const Stored& stored,
                                        std::vector<NewTensor>& dense) {
  const Shape& shape = stored.array.shape;
  const auto given = std::ranges::find(dense, name, &NewTensor::name);
  const bool is_declared = given != dense.end();
  NewTensor& tensor = is_declared ? *given : dense.emplace_back(NewTensor{name, shape});
  if (!is_declared) tensor.buffer = buffers_.contains(name) || stored.type->kind != Dtype::kReal;
  // The exported job may have given it another shape since it was declared.
  if (tensor.buffer && buffers_.contains(name)) tensor.shape = shape;
  if (tensor.shape != shape) {
    return Invalid("tensor %s has shape %s, but %s in %s", Quote(name), FormatShape(tensor.shape),
                   FormatShape(shape), QuotePath(stored.file->path()));
  }
  if (!tensor.buffer) {
    std::vector<float>& values = values_.emplace_back(ElementCount(shape));
    PARAMD_RETURN_IF_ERROR(
        Within(Quote(name), ReadAsFloats(*stored.file, stored.array, 0, values)));
    tensor.values = values;
    if (is_declared || !IsMask(values)) return absl::OkStatus();
    values_.pop_back();
    tensor.buffer = true;
  }
  return Within(Quote(name), ReadBuffer(stored, is_declared, tensor));
}

absl::Status ImportedWeights::ReadBuffer(const Stored& stored, bool is_declared,
                                         NewTensor& buffer) {
  std::vector<std::byte>& bytes = buffer_bytes_.emplace_back(stored.array.bytes);
  PARAMD_RETURN_IF_ERROR(stored.file->ReadAt(stored.array.offset, bytes.data(), bytes.size()));
  PARAMD_ASSIGN_OR_RETURN(const Dtype* declared, FindDtype(buffer.typed.dtype));
  const Dtype* type = stored.type;
  if (is_declared && declared != type) {
    std::vector<std::byte> converted(bytes.size() / type->bytes * declared->bytes);
    if (Convert(*type, bytes, *declared, converted, Rounding::kOfFloats).ok()) {
      bytes = std::move(converted);
      type = declared;
    }
  }
  buffer.values = {};
  buffer.typed = {type->name, bytes};
  return absl::OkStatus();
}

absl::Status ImportedWeights::AddTable(const TablePart& part, ConfigMap& tables) const {
  const auto dim = static_cast<double>(part.rows.array.shape[1]);
  const bool is_declared = tables.fields().contains(part.table);
  ConfigValue& entry = (*tables.mutable_fields())[part.table];
  // The configuration's own reader says what is wrong with it.
  if (is_declared && !entry.has_struct_value()) return absl::OkStatus();
  ConfigMap& table = *entry.mutable_struct_value();
  if (!is_declared) EntryOf(table, "dim").set_number_value(dim);
  ConfigReader reader(table, "");
  reader.Alias("embedding_dim", "dim");
  if (const double given = reader.Number("dim", dim); given != dim) {
    return Invalid("table %s has rows of width %g, but of width %g in %s", Quote(part.table), given,
                   dim, QuotePath(part.rows.file->path()));
  }
  if (const v1::TableSpec* recorded = Recorded(part.table)) {
    ConfigValue& init = EntryOf(table, "init");
    if (!IsGiven(init)) init = InitOf(*recorded);
    TakeKey(recorded->init(), init);
  }
  return absl::OkStatus();
}

absl::Status ImportedWeights::AddTo(ConfigMap& form, std::vector<NewTensor>& dense) {
  if (!recorded_.tables().empty()) {
    ConfigValue& seed = EntryOf(form, "seed");
    if (!IsGiven(seed)) seed.set_string_value(std::to_string(recorded_.seed()));
  }
  ConfigValue& declared = EntryOf(form, "tables");
  // The configuration's own reader says what is wrong with it.
  if (IsGiven(declared) && !declared.has_struct_value()) return absl::OkStatus();
  ConfigMap& tables = *declared.mutable_struct_value();
  for (const auto& [name, stored] : arrays_) {
    if (stored.array.shape.size() == 2 && tables.fields().contains(name)) {
      parts_.push_back({name, std::nullopt, stored});
    } else {
      PARAMD_RETURN_IF_ERROR(AddTensor(name, stored, dense));
    }
  }
  for (const TablePart& part : parts_) PARAMD_RETURN_IF_ERROR(AddTable(part, tables));
  return absl::OkStatus();
}

std::vector<std::string> ImportedWeights::CompareInitialRows(const v1::JobSpec& spec) const {
  std::vector<std::string> warnings;
  for (const v1::TableSpec& table : spec.tables()) {
    const v1::TableSpec* recorded = Recorded(table.name());
    if (recorded == nullptr) continue;
    const std::string before = DescribeInitialRows(*recorded, recorded_.seed());
    const std::string now = DescribeInitialRows(table, spec.seed());
    if (before == now) continue;
    warnings.push_back(absl::StrFormat(
        "table %s was exported with %s, but is given %s, so the rows that the files lack will read "
        "differently; leave those out to keep the export's",
        Quote(table.name()), before, now));
  }
  return warnings;
}

absl::Status ImportedWeights::ReadRows(const TablePart& part, int64_t first,
                                       std::span<float> values) {
  const int64_t dim = part.rows.array.shape[1];
  if (!part.scales) return ReadAsFloats(*part.rows.file, part.rows.array, first * dim, values);
  if (values.empty()) return absl::OkStatus();
  std::vector<int8_t> codes(values.size());
  std::vector<float> scales(values.size() / dim);
  PARAMD_RETURN_IF_ERROR(
      part.rows.file->ReadAt(part.rows.array.offset + first * dim, codes.data(), codes.size()));
  PARAMD_RETURN_IF_ERROR(ReadAsFloats(*part.scales->file, part.scales->array, first, scales));
  for (size_t row = 0, at = 0; row < scales.size(); ++row) {
    for (int64_t i = 0; i < dim; ++i, ++at)
      values[at] = static_cast<float>(codes[at]) * scales[row];
  }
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
      PARAMD_RETURN_IF_ERROR(Within("table " + Quote(part.table), ReadRows(part, first, values)));
      PARAMD_RETURN_IF_ERROR(take({part.table, ids, values}));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd::client
