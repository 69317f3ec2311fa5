#include "server/storage/model.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"
#include "server/config/buffer_changes.h"
#include "server/storage/row_budget.h"

namespace paramd::server {
namespace {

// Far beyond any limit, and well before sums could overflow.
constexpr int64_t kAbsurdBytes = int64_t{1} << 60;

int64_t GradientBytes(const DenseTensor::Geometry& geometry) {
  return static_cast<int64_t>(kernels::PadToLine(geometry.local_elements) * sizeof(float));
}

int64_t StagingBytesFor(int64_t gradient_bytes, const Model& model) {
  const v1::Mode& mode = model.layout.spec().mode();
  // A step of several pushes holds their sum while it stages the next, unless it holds them all.
  int64_t gradients = model.SumsPushes() ? 2 : 1;
  if (mode.synchronous().deterministic()) {
    gradients = int64_t{mode.synchronous().max_workers()} * mode.accumulate();
  }
  return std::min(gradient_bytes, kAbsurdBytes / gradients) * gradients;
}

void Claim(int64_t bytes, const ShardResources& resources, Model& model) {
  model.claims.push_back(std::make_shared<MemoryPool::Reservation>(resources.memory.Claim(bytes)));
  model.claimed_bytes += bytes;
}

absl::Status AddTensors(const Model::Options& options, const ShardResources& resources,
                        Model& model) {
  const v1::JobSpec& spec = model.layout.spec();
  std::vector<DenseTensor::Geometry> added;
  int64_t state_bytes = 0;
  int64_t gradient_bytes = 0;
  for (int i = static_cast<int>(model.tensors.size());
       i < spec.tensors_size() && state_bytes < kAbsurdBytes; ++i) {
    const kernels::Optimizer* optimizer = model.config.tensors[i].optimizer;
    added.emplace_back(model.layout.blocks(i), resources.partition, ShapeOf(spec.tensors(i)),
                       optimizer != nullptr ? optimizer->traits() : kernels::OptimizerTraits());
    gradient_bytes += GradientBytes(added.back());
    state_bytes += added.back().MemoryBytes();
  }
  if (added.empty()) return absl::OkStatus();

  const int64_t staging_bytes = StagingBytesFor(gradient_bytes, model);
  const std::string purpose =
      absl::StrFormat("the job (%s of weights and state, %s to stage a step)",
                      FormatBytes(state_bytes), FormatBytes(staging_bytes));
  resources.row_budget.MakeRoom(state_bytes + staging_bytes - options.credit_bytes,
                                /*is_staged=*/false);
  PARAMD_ASSIGN_OR_RETURN(
      MemoryPool::Reservation reservation,
      resources.memory.Reserve(state_bytes, purpose, staging_bytes - options.credit_bytes));
  Claim(staging_bytes, resources, model);
  const std::set<int> awaiting(options.awaiting_values.begin(), options.awaiting_values.end());
  for (const DenseTensor::Geometry& geometry : added) {
    PARAMD_ASSIGN_OR_RETURN(kernels::Memory values,
                            resources.memory.Allocate(geometry.MemoryBytes(), purpose));
    model.tensors.push_back(std::make_shared<DenseTensor>(
        geometry, !awaiting.contains(static_cast<int>(model.tensors.size())), resources.backend,
        std::move(values), reservation.Split(geometry.MemoryBytes())));
  }
  return absl::OkStatus();
}

absl::Status CheckStorable(const v1::TableSpec& table, const ShardResources& resources) {
  if (table.cache_bytes() > 0 && !resources.row_budget.has_disk()) {
    return Forbidden("'cache_bytes' needs a data folder, but the shard runs with --in-memory");
  }
  if (!table.dtype().empty() && resources.backend.traits().device_bytes) {
    return Forbidden("a shard on a GPU stores float32 rows only, but 'dtype' is %s",
                     Quote(table.dtype()));
  }
  return absl::OkStatus();
}

// Those who still read the previous revision keep its storage.
absl::Status ReplaceBuffers(const Model::Options& options, const ShardResources& resources,
                            Model& model) {
  const v1::JobSpec& spec = model.layout.spec();
  const std::set<int> awaiting(options.awaiting_values.begin(), options.awaiting_values.end());
  for (const int i : RedeclaredIn(spec, options.previous->layout.spec())) {
    const DenseTensor::Geometry geometry(model.layout.blocks(i), resources.partition,
                                         ShapeOf(spec.tensors(i)), kernels::OptimizerTraits());
    const std::string purpose = "buffer " + Quote(spec.tensors(i).name());
    resources.row_budget.MakeRoom(geometry.MemoryBytes(), /*is_staged=*/false);
    PARAMD_ASSIGN_OR_RETURN(MemoryPool::Reservation reservation,
                            resources.memory.Reserve(geometry.MemoryBytes(), purpose));
    PARAMD_ASSIGN_OR_RETURN(kernels::Memory values,
                            resources.memory.Allocate(geometry.MemoryBytes(), purpose));
    model.tensors[i] =
        std::make_shared<DenseTensor>(geometry, !awaiting.contains(i), resources.backend,
                                      std::move(values), std::move(reservation));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> Model::Create(const v1::JobLayout& layout,
                                                           const Options& options,
                                                           const ShardResources& resources) {
  PARAMD_ASSIGN_OR_RETURN(JobConfig config, JobConfig::Read(layout.spec(), resources.backend));
  // A stored spec may lack defaults, which all that reads the layout relies on.
  v1::JobLayout complete = layout;
  *complete.mutable_spec() = config.canonical;
  auto model = std::make_shared<Model>(Model{{JobLayout(std::move(complete)), std::move(config)}});
  model->clock_origin =
      options.previous != nullptr ? options.previous->clock_origin : options.clock_origin;
  if (options.previous != nullptr) {
    model->tensors = options.previous->tensors;
    model->tables = options.previous->tables;
    model->claims = options.previous->claims;
    model->claimed_bytes = options.previous->claimed_bytes;
    PARAMD_RETURN_IF_ERROR(ReplaceBuffers(options, resources, *model));
  }
  if (const int64_t more = model->StagingBytes() - model->claimed_bytes; more > 0) {
    resources.row_budget.MakeRoom(more, /*is_staged=*/false);
    PARAMD_RETURN_IF_ERROR(resources.memory.Reserve(0, "a step of more workers", more).status());
    Claim(more, resources, *model);
  }
  PARAMD_RETURN_IF_ERROR(AddTensors(options, resources, *model));
  const v1::JobSpec& spec = model->layout.spec();
  for (int i = static_cast<int>(model->tables.size()); i < spec.tables_size(); ++i) {
    const v1::TableSpec& table = spec.tables(i);
    const kernels::OptimizerTraits& traits = model->config.tables[i].optimizer->traits();
    const int64_t row_bytes = RowTable::CappedRowBytes(table, RowFormat(table, traits));
    PARAMD_RETURN_IF_ERROR(Within("table " + Quote(table.name()), CheckStorable(table, resources)));
    if (table.max_bytes() > 0 && table.max_bytes() < row_bytes) {
      return Invalid("table %s: 'max_bytes' is %d, but one row takes %d bytes", Quote(table.name()),
                     table.max_bytes(), row_bytes);
    }
    model->tables.push_back(std::make_shared<RowTable>(table, spec.seed(), traits, resources));
    // A reader may have seen the table before a recovery made it again.
    if (options.previous != nullptr) model->tables.back()->StartJournals();
  }
  return model;
}

std::shared_ptr<const Model> Model::Only(const v1::Names& names) const {
  const std::set<std::string> wanted(names.names().begin(), names.names().end());
  v1::JobLayout kept = layout.message();
  kept.clear_placements();
  v1::JobSpec& spec = *kept.mutable_spec();
  spec.clear_tensors();
  spec.clear_tables();
  JobConfig kept_config{.groups = config.groups};
  std::vector<std::shared_ptr<DenseTensor>> kept_tensors;
  std::vector<std::shared_ptr<RowTable>> kept_tables;
  for (int i = 0; i < std::ssize(tensors); ++i) {
    if (!wanted.contains(layout.spec().tensors(i).name())) continue;
    *spec.add_tensors() = layout.spec().tensors(i);
    *kept.add_placements() = layout.message().placements(i);
    kept_config.tensors.push_back(config.tensors[i]);
    kept_tensors.push_back(tensors[i]);
  }
  for (int i = 0; i < std::ssize(tables); ++i) {
    if (!wanted.contains(tables[i]->name())) continue;
    *spec.add_tables() = layout.spec().tables(i);
    kept_config.tables.push_back(config.tables[i]);
    kept_tables.push_back(tables[i]);
  }
  kept_config.canonical = spec;
  return std::make_shared<Model>(Model{{JobLayout(std::move(kept)), std::move(kept_config)},
                                       std::move(kept_tensors),
                                       std::move(kept_tables)});
}

int64_t Model::MemoryBytes() const {
  int64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor->geometry().MemoryBytes();
  for (const auto& table : tables) bytes += table->MemoryBytes();
  return bytes;
}

int64_t Model::TotalBytes() const {
  int64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor->geometry().MemoryBytes();
  for (const auto& table : tables) bytes += table->TotalBytes();
  return bytes;
}

int64_t Model::StagingBytes() const {
  int64_t gradient_bytes = 0;
  for (const auto& tensor : tensors) gradient_bytes += GradientBytes(tensor->geometry());
  return StagingBytesFor(gradient_bytes, *this);
}

absl::StatusOr<int> Model::FindReadyTensor(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int index, layout.FindTensor(name));
  if (!tensors[index]->has_values()) {
    return Forbidden("tensor %s has not received its initial values yet", Quote(name));
  }
  return index;
}

absl::StatusOr<int64_t> Model::CheckIds(int table, const v1::Rows& rows, int shard) const {
  const absl::StatusOr<int64_t> count = CountItems(rows.ids(), sizeof(int64_t), "ids");
  if (!count.ok()) return Within("table " + Quote(rows.table()), count.status());
  const bool bounded = layout.spec().tables(table).rows() > 0;
  const int shard_count = layout.shard_count();
  for (int64_t i = 0; i < *count; ++i) {
    const int64_t id = IdAt(rows.ids(), i);
    if (bounded) PARAMD_RETURN_IF_ERROR(layout.CheckId(table, id));
    if (shard_count > 1 && ShardOfRow(id, shard_count) != shard) {
      return Invalid("id %d of table %s lives on shard %d", id, Quote(rows.table()),
                     ShardOfRow(id, shard_count));
    }
  }
  return *count;
}

}  // namespace paramd::server
