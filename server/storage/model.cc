#include "server/storage/model.h"

#include <utility>

#include "proto/chunk_codec.h"
#include "proto/hash.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {
namespace {

absl::Status AddTensors(const Model::Options& options, const ShardResources& resources,
                        Model& model) {
  const v1::JobSpec& spec = model.layout.spec();
  std::vector<DenseTensor::Geometry> added;
  int64_t state_bytes = 0;
  int64_t gradient_bytes = 0;
  for (int i = 0; i < spec.tensors_size(); ++i) {
    const kernels::Optimizer* optimizer = model.config.tensors[i].optimizer;
    const DenseTensor::Geometry geometry(
        model.layout.blocks(i), resources.shard, ShapeOf(spec.tensors(i)),
        optimizer != nullptr ? optimizer->traits() : kernels::OptimizerTraits());
    gradient_bytes +=
        static_cast<int64_t>(kernels::PadToLine(geometry.local_elements) * sizeof(float));
    if (i < static_cast<int>(model.tensors.size())) continue;
    state_bytes += geometry.MemoryBytes();
    added.push_back(geometry);
    // Far beyond any limit, and well before the sums could overflow.
    if (state_bytes > int64_t{1} << 60) break;
  }
  if (added.empty()) return absl::OkStatus();

  // A step of several pushes holds their sum while it stages the next.
  const int64_t staging_bytes = gradient_bytes * (model.SumsPushes() ? 2 : 1);
  const std::string purpose =
      absl::StrFormat("the job (%s of weights and state, %s to stage a step)",
                      FormatBytes(state_bytes), FormatBytes(staging_bytes));
  PARAMD_ASSIGN_OR_RETURN(
      MemoryPool::Reservation reservation,
      resources.memory.Reserve(state_bytes, purpose, staging_bytes - options.credit_bytes));
  // Tensors are never removed from a job, so the first may as well hold it for all.
  for (const DenseTensor::Geometry& geometry : added) {
    PARAMD_ASSIGN_OR_RETURN(kernels::Memory values,
                            resources.memory.Allocate(geometry.MemoryBytes(), purpose));
    model.tensors.push_back(std::make_shared<DenseTensor>(
        geometry, !options.awaits_values, resources.backend, std::move(values),
        std::exchange(reservation, MemoryPool::Reservation())));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> Model::Create(const v1::JobLayout& layout,
                                                           const Options& options,
                                                           const ShardResources& resources) {
  PARAMD_ASSIGN_OR_RETURN(JobConfig config, JobConfig::Read(layout.spec(), resources.backend));
  auto model = std::make_shared<Model>(Model{JobLayout(layout), std::move(config)});
  if (options.previous != nullptr) {
    model->tensors = options.previous->tensors;
    model->tables = options.previous->tables;
  }
  PARAMD_RETURN_IF_ERROR(AddTensors(options, resources, *model));
  const v1::JobSpec& spec = layout.spec();
  for (int i = static_cast<int>(model->tables.size()); i < spec.tables_size(); ++i) {
    model->tables.push_back(std::make_shared<RowTable>(
        spec.tables(i), spec.seed(), model->config.tables[i].optimizer->traits(), resources));
  }
  return model;
}

int64_t Model::MemoryBytes() const {
  int64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor->geometry().MemoryBytes();
  for (const auto& table : tables) bytes += table->row_count() * table->row_bytes();
  return bytes;
}

bool Model::SumsPushes() const {
  const v1::Mode& mode = layout.spec().mode();
  return mode.synchronous().workers() > 1 || mode.accumulate() > 1;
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
