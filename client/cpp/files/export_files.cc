#include "client/cpp/files/export_files.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/files/weight_files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"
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

}  // namespace

absl::StatusOr<ExportFiles> ExportFiles::Begin(const Path& path, const Contents& contents,
                                               const ExportOptions& options) {
  if (path.empty()) return Invalid("an export needs a path");
  if (options.max_file_bytes < 1) return Invalid("the size of a file must be above 0");
  ExportFiles files(MainFileAt(path), options);
  for (const Path& target : {files.main_file_, IndexOf(files.main_file_)}) {
    if (options.overwrite || !Exists(target)) continue;
    return absl::AlreadyExistsError(QuotePath(target) +
                                    " exists; choose another path, or overwrite it");
  }
  PARAMD_RETURN_IF_ERROR(files.Plan(contents));
  PARAMD_RETURN_IF_ERROR(files.CreateFiles(contents.step));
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
    PARAMD_RETURN_IF_ERROR(PlanTable(spec.tables(i), contents.rows[i]));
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
  const Dtype& type = DtypeOf(spec);
  const auto element_bytes = static_cast<int64_t>(type.bytes);
  safetensors::Array array{type.in_safetensors, {spec.shape().begin(), spec.shape().end()}};
  MakeRoom(ElementCount(array.shape) * element_bytes);
  if (array.dtype.empty()) {
    array.dtype = "U8";
    array.shape.push_back(element_bytes);
  }
  PARAMD_ASSIGN_OR_RETURN(tensors_[spec.name()], Add(spec.name(), std::move(array)));
  return absl::OkStatus();
}

absl::Status ExportFiles::PlanTable(const v1::TableSpec& spec, int64_t rows) {
  Table& table = tables_[spec.name()] = {spec.dim()};
  const int64_t row_bytes = kIdBytes + spec.dim() * kFloatBytes;
  const int64_t most = std::max<int64_t>(options_.max_file_bytes / row_bytes, 1);
  for (int64_t first = 0; first == 0 || first < rows; first += most) {
    const int64_t count = std::min(most, rows - first);
    const std::string number = rows > most ? absl::StrCat(".", first / most) : "";
    MakeRoom(count * row_bytes);
    TablePart& part = table.parts.emplace_back();
    PARAMD_ASSIGN_OR_RETURN(part.ids, Add(spec.name() + ".ids" + number, {"I64", {count}}));
    PARAMD_ASSIGN_OR_RETURN(part.rows,
                            Add(spec.name() + ".rows" + number, {"F32", {count, spec.dim()}}));
  }
  return absl::OkStatus();
}

absl::Status ExportFiles::CreateFiles(int64_t step) {
  if (main_file_.has_parent_path()) PARAMD_RETURN_IF_ERROR(MakeFolders(main_file_.parent_path()));
  const std::string stem = Path(main_file_).replace_extension();
  for (safetensors::Header& header : headers_) {
    paths_.push_back(headers_.size() == 1
                         ? main_file_
                         : Path(absl::StrFormat("%s-%05d-of-%05d%s", stem, paths_.size() + 1,
                                                headers_.size(), kSafetensorsSuffix)));
    // What Transformers looks for in a state dict.
    header.metadata["format"] = "pt";
    header.metadata[kStepKey] = absl::StrCat(step);
    header.metadata[kFileCountKey] = absl::StrCat(headers_.size());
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

absl::Status ExportFiles::TakeRows(const v1::Rows& rows) {
  const auto found = tables_.find(rows.table());
  if (found == tables_.end()) return Unexpected(rows.table());
  Table& table = found->second;
  const int64_t row_bytes = table.dim * kFloatBytes;
  const int64_t count =
      std::min(std::ssize(rows.ids()) / kIdBytes, std::ssize(rows.data()) / row_bytes);
  for (int64_t done = 0; done < count;) {
    if (table.next_part == table.parts.size()) return Unexpected(rows.table());
    TablePart& part = table.parts[table.next_part];
    const int64_t room = headers_[part.ids.file].arrays.at(part.ids.key).shape[0] - part.filled;
    const int64_t taken = std::min(room, count - done);
    PARAMD_RETURN_IF_ERROR(
        Write(part.ids, part.filled * kIdBytes, &rows.ids()[done * kIdBytes], taken * kIdBytes));
    PARAMD_RETURN_IF_ERROR(Write(part.rows, part.filled * row_bytes, &rows.data()[done * row_bytes],
                                 taken * row_bytes));
    part.filled += taken;
    done += taken;
    if (taken == room) ++table.next_part;
  }
  return absl::OkStatus();
}

absl::Status ExportFiles::Take(const v1::Chunk& chunk) {
  for (const v1::Tensor& piece : chunk.dense()) {
    const auto tensor = tensors_.find(piece.name());
    if (tensor == tensors_.end()) return Unexpected(piece.name());
    const Place& place = tensor->second;
    const int64_t size = headers_[place.file].arrays.at(place.key).bytes;
    const int64_t offset = piece.offset() * kFloatBytes;
    int64_t bytes = std::ssize(piece.data());
    // A buffer's last word may be padded.
    if (bytes > 0 && offset + bytes == WordsFor(size) * kFloatBytes) bytes = size - offset;
    PARAMD_RETURN_IF_ERROR(Write(place, offset, piece.data().data(), bytes));
  }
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
  return Exported{.bytes = total_bytes_, .files = {paths_.begin(), paths_.end()}};
}

}  // namespace paramd::client
