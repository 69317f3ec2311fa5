#include "server/checkpoint/shard_file.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/config/placement.h"
#include "server/records/json.h"

namespace paramd::server {
namespace {

constexpr char kLayoutKey[] = "paramd.layout";

// Fills `map`, with each offset from place(name, dtype, shape).
template <class Place>
void Describe(const JobLayout& layout, const JobConfig& config, int shard,
              const std::vector<ShardFileMap::Counts>& counts, const Place& place,
              ShardFileMap& map) {
  map = ShardFileMap();
  const v1::JobSpec& spec = layout.spec();
  for (int i = 0; i < spec.tensors_size(); ++i) {
    const std::string& name = spec.tensors(i).name();
    const kernels::Optimizer* optimizer = config.tensors[i].optimizer;
    const DenseTensor::Geometry geometry(
        layout.blocks(i), shard, ShapeOf(spec.tensors(i)),
        optimizer != nullptr ? optimizer->traits() : kernels::OptimizerTraits());
    ShardFileMap::Tensor& tensor = map.tensors.emplace_back(ShardFileMap::Tensor{geometry});
    tensor.values =
        place("values/" + name, "F32", {1 + geometry.state_slots, geometry.local_elements});
    tensor.updates = place("updates/" + name, "I64", {1});
    if (!geometry.has_norm_state) continue;
    tensor.norms =
        place("norms/" + name, "F32",
              {geometry.SpanningNorms() + geometry.NormStatesIn(geometry.local_elements)});
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    const std::string& name = spec.tables(i).name();
    const auto floats = static_cast<int64_t>(
        RowTable::ImageFloats(spec.tables(i).dim(), config.tables[i].optimizer->traits()));
    const auto describe = [&](const std::string& prefix, int64_t count) {
      const auto column = [&](const char* kind, const char* type) {
        return place(absl::StrCat(prefix, kind, "/", name), type, {count});
      };
      ShardFileMap::Rows rows{
          .count = count, .ids = column("ids", "I64"), .updates = column("updates", "U32")};
      if (counts[i].has_idle) rows.idle = column("idle", "I64");
      return rows;
    };
    ShardFileMap::Table& table = map.tables.emplace_back();
    table.rows = describe("", counts[i].rows);
    table.rows.image_floats = floats;
    table.rows.images = place("values/" + name, "F32", {counts[i].rows, floats});
    if (counts[i].candidates > 0) table.candidates = describe("candidate_", counts[i].candidates);
  }
}

std::vector<ShardFileMap::Counts> CountsIn(const safetensors::Header& header,
                                           const v1::JobSpec& spec,
                                           const v1::CheckpointFile& expected) {
  std::vector<ShardFileMap::Counts> counts;
  for (int i = 0; i < spec.tables_size(); ++i) {
    const auto ids = header.arrays.find("candidate_ids/" + spec.tables(i).name());
    counts.push_back({expected.rows(i),
                      ids == header.arrays.end() ? 0 : ids->second.bytes / int64_t{sizeof(int64_t)},
                      header.arrays.contains("idle/" + spec.tables(i).name())});
  }
  return counts;
}

absl::StatusOr<safetensors::Header> ReadVerifiedHeader(const VerifiedFile& file, int64_t size) {
  uint64_t length = 0;
  PARAMD_RETURN_IF_ERROR(file.ReadAt(0, &length, sizeof(length)));
  std::string header(std::min<uint64_t>(length, size), '\0');
  PARAMD_RETURN_IF_ERROR(file.ReadAt(sizeof(length), header.data(), header.size()));
  return safetensors::Header::Read(file.unverified());
}

}  // namespace

Path ShardFilePath(const Path& checkpoint_folder, int shard, int shard_count) {
  return checkpoint_folder / absl::StrCat("shard-", shard, "-of-", shard_count, ".safetensors");
}

std::vector<ShardFileMap::Run> ShardFileMap::Tensor::RunsOf(int64_t block) const {
  const int64_t start = block * geometry.blocks.block_elements();
  const int64_t size = geometry.blocks.BlockSize(geometry.shard, block);
  std::vector<Run> runs;
  for (int slot = 0; slot <= geometry.state_slots; ++slot) {
    runs.push_back({values + (slot * geometry.local_elements + start) * kFloatBytes, size});
  }
  runs.push_back({norms + geometry.NormStatesIn(start) * kFloatBytes, geometry.NormStatesIn(size)});
  return runs;
}

absl::StatusOr<ShardFileMap> ShardFileMap::Plan(const Model& model, int shard,
                                                const std::vector<Counts>& counts,
                                                std::string& start) {
  safetensors::Header header;
  PARAMD_ASSIGN_OR_RETURN(header.metadata[kLayoutKey], ToJson(model.layout.message()));
  ShardFileMap map;
  const auto place = [&](const std::string& name, const char* dtype, std::vector<int64_t> shape) {
    return header.arrays.emplace(name, safetensors::Array{dtype, std::move(shape)})
        .first->second.offset;
  };
  // Once to list the arrays, and again when they have their offsets.
  Describe(model.layout, model.config, shard, counts, place, map);
  start = header.LayOut();
  Describe(model.layout, model.config, shard, counts, place, map);
  map.bytes = std::ssize(start);
  for (const auto& [name, array] : header.arrays) map.bytes += array.bytes;
  return map;
}

Task<absl::StatusOr<ShardFile>> ShardFile::Open(FileSystem& files, const Path& checkpoint_folder,
                                                const v1::Checkpoint& checkpoint, int shard,
                                                const kernels::Backend& backend,
                                                VerifiedFile::BlockSums sums, BulkWork& work) {
  const Path path = ShardFilePath(checkpoint_folder, shard, checkpoint.files_size());
  FileSystem::Opened file = files.Open(path);
  if (absl::IsNotFound(file.status()))
    co_return absl::DataLossError(QuotePath(path) + " is missing");
  PARAMD_CO_RETURN_IF_ERROR(file.status());
  const std::shared_ptr<const OpenFile> opened = *std::move(file);
  PARAMD_CO_ASSIGN_OR_RETURN(
      VerifiedFile verified,
      co_await VerifiedFile::Open(opened, checkpoint.files(shard), std::move(sums), work));
  co_return Read(std::move(verified), checkpoint, shard, backend);
}

absl::StatusOr<ShardFile> ShardFile::Read(VerifiedFile file, const v1::Checkpoint& checkpoint,
                                          int shard, const kernels::Backend& backend) {
  const Path path = file.path();
  const v1::CheckpointFile& expected = checkpoint.files(shard);
  PARAMD_ASSIGN_OR_RETURN(safetensors::Header header, ReadVerifiedHeader(file, expected.bytes()));
  v1::JobLayout stored;
  PARAMD_RETURN_IF_ERROR(Within(QuotePath(path), FromJson(header.metadata[kLayoutKey], stored)));
  absl::StatusOr<JobConfig> config = CheckStoredLayout(stored, backend);
  PARAMD_RETURN_IF_ERROR(Within(QuotePath(path), config.status()));
  if (stored.shard_count() != checkpoint.files_size() ||
      stored.spec().tables_size() != expected.rows_size()) {
    return absl::DataLossError(QuotePath(path) + " belongs to another checkpoint");
  }

  ShardFile opened{std::move(file), shard, JobLayout(std::move(stored)), *std::move(config)};
  absl::Status status;
  const auto place = [&](const std::string& name, const char* dtype,
                         const std::vector<int64_t>& shape) {
    const safetensors::Array& array = header.arrays[name];
    if (status.ok() && (array.dtype != dtype || array.shape != shape)) {
      status = absl::DataLossError(absl::StrFormat("%s lacks the %s array %s of shape %s",
                                                   QuotePath(path), dtype, Quote(name),
                                                   FormatShape(shape)));
    }
    return array.offset;
  };
  Describe(opened.layout, opened.config, shard, CountsIn(header, opened.layout.spec(), expected),
           place, opened.map);
  PARAMD_RETURN_IF_ERROR(status);
  return opened;
}

}  // namespace paramd::server
