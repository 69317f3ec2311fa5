#include "client/cpp/files/export_files.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/data/change_cursor.h"
#include "client/cpp/data/stored_scan.h"
#include "client/cpp/files/row_codes.h"
#include "client/cpp/files/weight_files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"
#include "common/wire/chunk_codec.h"
#include "nlohmann/json.hpp"

namespace paramd::client {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kIdBytes = sizeof(int64_t);
// All are open at once.
constexpr size_t kMaxFiles = 900;

absl::Status Unexpected(const std::string& name) {
  return absl::InternalError("a shard sent more of " + Quote(name) + " than it had announced");
}

std::string RecordInitialRows(const v1::JobSpec& spec) {
  const ConfigMap form = WriteJobForm(spec);
  ConfigMap record;
  auto& fields = *record.mutable_fields();
  fields["seed"] = form.fields().at("seed");
  auto& tables = *fields["tables"].mutable_struct_value()->mutable_fields();
  for (const auto& [name, table] : form.fields().at("tables").struct_value().fields()) {
    auto& kept = *tables[name].mutable_struct_value()->mutable_fields();
    for (const char* key : {"dim", "init"}) kept[key] = table.struct_value().fields().at(key);
  }
  return ConfigToJson(record);
}

template <class Item>
std::string_view ViewOfBytes(const std::vector<Item>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)};
}

std::vector<uint16_t> ToBfloat16(const std::string& floats) {
  std::vector<float> values;
  AppendItems(floats, values);
  std::vector<uint16_t> narrow(values.size());
  EncodeElements(values, ElementType::kBfloat16, narrow.data());
  return narrow;
}

}  // namespace

absl::StatusOr<ExportFiles> ExportFiles::Begin(const Path& path, const Contents& contents,
                                               const ExportOptions& options, WeightType type) {
  if (path.empty()) return Invalid("an export needs a path");
  if (options.max_file_bytes < 1) return Invalid("the size of a file must be above 0");
  if (type == WeightType::kInt8 && contents.layout.spec().tables().empty()) {
    return Invalid("int8 is for the rows of tables, and the job has none; use bfloat16");
  }
  ExportFiles files(MainFileAt(path), options, type);
  files.result_.step = files.result_.last_step = contents.step;
  files.result_.cursor = contents.cursor;
  files.result_.since = contents.since;
  files.result_.reset = contents.reset;
  for (const Path& target : {files.main_file_, IndexOf(files.main_file_)}) {
    if (options.overwrite || !Exists(target)) continue;
    return absl::AlreadyExistsError(QuotePath(target) +
                                    " exists; choose another path, or overwrite it");
  }
  PARAMD_RETURN_IF_ERROR(files.Plan(contents));
  PARAMD_RETURN_IF_ERROR(files.CreateFiles());
  return files;
}

void ExportFiles::MakeRoom(int64_t bytes) {
  if (last_file_bytes_ == 0 || last_file_bytes_ + bytes <= options_.max_file_bytes) return;
  headers_.emplace_back();
  last_file_bytes_ = 0;
}

absl::StatusOr<ExportFiles::Place> ExportFiles::Add(const std::string& key,
                                                    safetensors::Array array) {
  if (headers_.size() > kMaxFiles) {
    return Invalid("the export would be more than %d files; allow larger ones", kMaxFiles);
  }
  if (key == safetensors::kMetadataKey || !keys_.emplace(key, headers_.size() - 1).second) {
    return Forbidden("the job cannot be exported, because the name %s would mean two things",
                     Quote(key));
  }
  const int64_t bytes = ElementCount(array.shape) * safetensors::BytesOf(array.dtype);
  last_file_bytes_ += bytes;
  total_bytes_ += bytes;
  headers_.back().arrays[key] = std::move(array);
  return Place{headers_.size() - 1, key};
}

absl::Status ExportFiles::Plan(const Contents& contents) {
  const v1::JobSpec& spec = contents.layout.spec();
  nlohmann::json buffers = nlohmann::json::array();
  nlohmann::json dtypes = nlohmann::json::object();
  for (const std::string& name : contents.tensors) {
    PARAMD_ASSIGN_OR_RETURN(const int index, contents.layout.FindTensor(name));
    PARAMD_RETURN_IF_ERROR(PlanTensor(spec.tensors(index)));
    if (spec.tensors(index).buffer()) buffers.push_back(name);
    const Dtype& type = DtypeOf(spec.tensors(index));
    if (*type.in_safetensors == '\0') dtypes[name] = type.name;
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    const std::string& name = spec.tables(i).name();
    Table& table = tables_[name] = {spec.tables(i).dim()};
    PARAMD_ASSIGN_OR_RETURN(table.rows,
                            PlanList(name, ColumnsOfRows(table.dim), contents.rows.at(i)));
    if (contents.since.empty()) continue;
    const std::vector<Column> ids = {{".deleted", {"I64", {}}}};
    PARAMD_ASSIGN_OR_RETURN(table.deleted, PlanList(name, ids, contents.deleted.at(i)));
  }
  const std::string initial_rows = RecordInitialRows(spec);
  for (safetensors::Header& header : headers_) {
    header.metadata[kBuffersKey] = buffers.dump();
    if (!dtypes.empty()) header.metadata[kDtypesKey] = dtypes.dump();
    header.metadata[kInitialRowsKey] = initial_rows;
  }
  return absl::OkStatus();
}

absl::Status ExportFiles::PlanTensor(const v1::TensorSpec& spec) {
  Tensor& tensor = tensors_[spec.name()];
  tensor.is_narrowed = type_ == WeightType::kBfloat16 && !spec.buffer();
  const Dtype& type = tensor.is_narrowed ? *safetensors::DtypeNamed("BF16") : DtypeOf(spec);
  const auto element_bytes = static_cast<int64_t>(type.bytes);
  safetensors::Array array{type.in_safetensors, {spec.shape().begin(), spec.shape().end()}};
  MakeRoom(ElementCount(array.shape) * element_bytes);
  if (array.dtype.empty()) {
    array.dtype = "U8";
    array.shape.push_back(element_bytes);
  }
  PARAMD_ASSIGN_OR_RETURN(tensor.place, Add(spec.name(), std::move(array)));
  return absl::OkStatus();
}

std::vector<ExportFiles::Column> ExportFiles::ColumnsOfRows(int64_t dim) const {
  const Column ids{".ids", {"I64", {}}};
  // Not ".rows", so that no reader takes the codes for weights.
  if (type_ == WeightType::kInt8) return {ids, {".codes", {"I8", {dim}}}, {".scales", {"F32", {}}}};
  return {ids, {".rows", {type_ == WeightType::kBfloat16 ? "BF16" : "F32", {dim}}}};
}

absl::StatusOr<ExportFiles::List> ExportFiles::PlanList(const std::string& table,
                                                        const std::vector<Column>& columns,
                                                        int64_t size) {
  List list;
  int64_t bytes_per_id = 0;
  for (const Column& column : columns) {
    list.entry_bytes.push_back(ElementCount(column.entry.shape) *
                               safetensors::BytesOf(column.entry.dtype));
    bytes_per_id += list.entry_bytes.back();
  }
  const int64_t most =
      std::max<int64_t>(options_.max_file_bytes / std::max(bytes_per_id, kIdBytes), 1);
  for (int64_t first = 0; first == 0 || first < size; first += most) {
    const std::string number = size > most ? absl::StrCat(".", first / most) : "";
    List::Part& part = list.parts.emplace_back();
    part.size = std::min(most, size - first);
    MakeRoom(part.size * bytes_per_id);
    for (const Column& column : columns) {
      safetensors::Array array = column.entry;
      array.shape.insert(array.shape.begin(), part.size);
      PARAMD_ASSIGN_OR_RETURN(part.columns.emplace_back(),
                              Add(absl::StrCat(table, column.suffix, number), std::move(array)));
    }
  }
  return list;
}

absl::Status ExportFiles::CreateFiles() {
  // What Transformers looks for in a state dict is "format".
  std::map<std::string, std::string> metadata = {{"format", "pt"},
                                                 {kStepKey, absl::StrCat(result_.step)},
                                                 {kFileCountKey, absl::StrCat(headers_.size())},
                                                 {kCursorKey, result_.cursor},
                                                 {kSinceKey, result_.since},
                                                 {kResetKey, WordsOf(result_.reset).name},
                                                 {kWeightTypeKey, TypeName(type_)},
                                                 {kAverageKey, options_.average ? "true" : ""}};
  std::erase_if(metadata, [](const auto& entry) { return entry.second.empty(); });
  if (main_file_.has_parent_path()) PARAMD_RETURN_IF_ERROR(MakeFolders(main_file_.parent_path()));
  const std::string stem = Path(main_file_).replace_extension();
  for (safetensors::Header& header : headers_) {
    paths_.push_back(headers_.size() == 1
                         ? main_file_
                         : Path(absl::StrFormat("%s-%05d-of-%05d%s", stem, paths_.size() + 1,
                                                headers_.size(), kSafetensorsSuffix)));
    header.metadata.insert(metadata.begin(), metadata.end());
    const std::string start = header.LayOut();
    PARAMD_ASSIGN_OR_RETURN(AtomicFile draft, AtomicFile::Begin(LocalFileSystem(), paths_.back()));
    PARAMD_RETURN_IF_ERROR(draft.file().WriteAt(0, start.data(), start.size()));
    drafts_.push_back(std::move(draft));
  }
  return absl::OkStatus();
}

absl::Status ExportFiles::Write(const Place& place, int64_t offset, const void* data,
                                int64_t bytes) {
  const safetensors::Array& array = headers_[place.file].arrays.at(place.key);
  if (offset < 0 || offset > array.bytes - bytes) return Unexpected(place.key);
  PARAMD_RETURN_IF_ERROR(drafts_[place.file].file().WriteAt(array.offset + offset, data, bytes));
  written_bytes_ += bytes;
  return absl::OkStatus();
}

absl::Status ExportFiles::Append(const std::string& table,
                                 const std::vector<std::string_view>& columns, List& list) {
  const int64_t count = std::ssize(columns.front()) / kIdBytes;
  for (int64_t done = 0; done < count;) {
    if (list.next_part == list.parts.size()) return Unexpected(table);
    List::Part& part = list.parts[list.next_part];
    const int64_t taken = std::min(part.size - part.filled, count - done);
    for (size_t i = 0; i < columns.size(); ++i) {
      const int64_t bytes = list.entry_bytes[i];
      PARAMD_RETURN_IF_ERROR(
          Write(part.columns[i], part.filled * bytes, &columns[i][done * bytes], taken * bytes));
    }
    part.filled += taken;
    done += taken;
    if (part.filled == part.size) ++list.next_part;
  }
  return absl::OkStatus();
}

absl::Status ExportFiles::TakeRows(const v1::Rows& rows) {
  const auto found = tables_.find(rows.table());
  if (found == tables_.end()) return Unexpected(rows.table());
  Table& table = found->second;
  const int64_t count = std::ssize(rows.ids()) / kIdBytes;
  if (std::ssize(rows.data()) != count * table.dim * kFloatBytes) return Unexpected(rows.table());
  if (type_ == WeightType::kFloat32) {
    return Append(rows.table(), {rows.ids(), rows.data()}, table.rows);
  }
  if (type_ == WeightType::kBfloat16) {
    return Append(rows.table(), {rows.ids(), ViewOfBytes(ToBfloat16(rows.data()))}, table.rows);
  }
  std::vector<float> values;
  AppendItems(rows.data(), values);
  std::vector<int8_t> codes(values.size());
  std::vector<float> scales(count);
  for (int64_t row = 0; row < count; ++row) {
    const std::optional<float> scale =
        EncodeRow(std::span(values).subspan(row * table.dim, table.dim),
                  std::span(codes).subspan(row * table.dim, table.dim));
    if (!scale) {
      return Forbidden("the row of id %d in table %s is not finite, so int8 cannot hold it",
                       IdAt(rows.ids(), row), Quote(rows.table()));
    }
    scales[row] = *scale;
  }
  return Append(rows.table(), {rows.ids(), ViewOfBytes(codes), ViewOfBytes(scales)}, table.rows);
}

absl::Status ExportFiles::TakeDeleted(const v1::Rows& rows) {
  const auto found = tables_.find(rows.table());
  if (found == tables_.end()) return Unexpected(rows.table());
  // A whole export lacks those ids anyway.
  if (result_.since.empty()) return absl::OkStatus();
  return Append(rows.table(), {rows.ids()}, found->second.deleted);
}

absl::Status ExportFiles::TakePiece(const v1::Tensor& piece) {
  const auto tensor = tensors_.find(piece.name());
  if (tensor == tensors_.end()) return Unexpected(piece.name());
  const Place& place = tensor->second.place;
  if (tensor->second.is_narrowed) {
    const std::vector<uint16_t> narrow = ToBfloat16(piece.data());
    return Write(place, piece.offset() * int64_t{sizeof(uint16_t)}, narrow.data(),
                 std::ssize(ViewOfBytes(narrow)));
  }
  const int64_t size = headers_[place.file].arrays.at(place.key).bytes;
  const int64_t offset = piece.offset() * kFloatBytes;
  int64_t bytes = std::ssize(piece.data());
  // A buffer's last word may be padded.
  if (bytes > 0 && offset + bytes == WordsFor(size) * kFloatBytes) bytes = size - offset;
  return Write(place, offset, piece.data().data(), bytes);
}

absl::Status ExportFiles::Take(const v1::Chunk& chunk) {
  for (const v1::Tensor& piece : chunk.dense()) PARAMD_RETURN_IF_ERROR(TakePiece(piece));
  for (const v1::Rows& rows : chunk.sparse()) PARAMD_RETURN_IF_ERROR(TakeRows(rows));
  if (options_.progress) options_.progress(written_bytes_, total_bytes_);
  return absl::OkStatus();
}

absl::StatusOr<Exported> ExportFiles::Finish() {
  if (written_bytes_ != total_bytes_) {
    return absl::UnavailableError(
        absl::StrFormat("the shards sent %d of %d bytes, as happens if the job is recovered "
                        "meanwhile; export again",
                        written_bytes_, total_bytes_));
  }
  // An old index goes first and the new one comes last, so that none ever lists a mix of two.
  const Path index = IndexOf(main_file_);
  if (paths_.size() > 1) PARAMD_RETURN_IF_ERROR(RemoveFile(index));
  for (AtomicFile& draft : drafts_) PARAMD_RETURN_IF_ERROR(draft.Publish());
  if (paths_.size() > 1) {
    nlohmann::json json = {{"metadata", {{"total_size", total_bytes_}}}};
    for (const auto& [key, file] : keys_) json["weight_map"][key] = paths_[file].filename();
    PARAMD_RETURN_IF_ERROR(PublishWholeFile(
        index, json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n"));
  }
  PARAMD_RETURN_IF_ERROR(RemoveFile(paths_.size() > 1 ? main_file_ : index));
  result_.bytes = total_bytes_;
  result_.files.assign(paths_.begin(), paths_.end());
  return result_;
}

}  // namespace paramd::client
