#include "server/serving/step_builder.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/chunk_codec.h"
#include "google/protobuf/util/message_differencer.h"

namespace paramd::server {
namespace {

// It follows from the trainers' layout alone, so all shards agree, also after a restart.
v1::JobLayout PlacedOn(int shard_count, v1::JobLayout layout) {
  layout.set_shard_count(shard_count);
  for (int i = 0; i < layout.placements_size(); ++i) {
    layout.mutable_placements(i)->set_first_shard(i % shard_count);
  }
  return layout;
}

// The trainers decide which rows there are, and the follower's own memory where they lie.
v1::TableSpec WithoutRules(const v1::TableSpec& spec) {
  v1::TableSpec plain;
  plain.set_name(spec.name());
  plain.set_dim(spec.dim());
  plain.set_dtype(spec.dtype());
  plain.set_admit_after(1);
  *plain.mutable_init() = spec.init();
  return plain;
}

class StepBuilder {
 public:
  StepBuilder(StagedStep& staged, const ShardResources& resources)
      : staged_(staged), resources_(resources) {}

  absl::Status Begin(const v1::OpenChangesResponse& changes, const Model* previous) {
    if (previous != nullptr &&
        previous->layout.message().revision() == changes.layout().revision()) {
      model_ = std::make_shared<Model>(Model{JobRevision(*previous)});
    } else {
      PARAMD_ASSIGN_OR_RETURN(
          JobRevision revision,
          JobRevision::Read(PlacedOn(resources_.partition_count, changes.layout()),
                            resources_.backend));
      model_ = std::make_shared<Model>(Model{std::move(revision)});
    }
    const v1::JobSpec& spec = model_->layout.spec();
    const std::set<int> coming(changes.tensors().begin(), changes.tensors().end());
    const std::set<int> awaiting(changes.awaiting_values().begin(),
                                 changes.awaiting_values().end());
    for (int i = 0; i < spec.tensors_size(); ++i) {
      const bool has_values = !awaiting.contains(i);
      if (!coming.contains(i) && previous != nullptr && i < std::ssize(previous->tensors) &&
          previous->tensors[i]->has_values() == has_values &&
          HaveSameForm(previous->layout.spec().tensors(i), spec.tensors(i))) {
        model_->tensors.push_back(previous->tensors[i]);
      } else {
        PARAMD_RETURN_IF_ERROR(AddTensor(i, has_values));
      }
    }
    if (previous != nullptr) model_->tables = previous->tables;
    for (int i = static_cast<int>(model_->tables.size()); i < spec.tables_size(); ++i) {
      model_->tables.push_back(std::make_shared<RowTable>(WithoutRules(spec.tables(i)), spec.seed(),
                                                          kernels::OptimizerTraits(), resources_));
    }
    staged_.delta.tables.resize(model_->tables.size());
    return absl::OkStatus();
  }

  absl::Status Take(const v1::ReadChangesResponse& answer) {
    for (const v1::Tensor& piece : answer.weights().dense()) {
      PARAMD_RETURN_IF_ERROR(TakePiece(piece));
    }
    for (const v1::Rows& rows : answer.weights().sparse()) {
      PARAMD_RETURN_IF_ERROR(TakeRows(rows, /*are_deleted=*/false));
    }
    for (const v1::Rows& rows : answer.deleted()) {
      PARAMD_RETURN_IF_ERROR(TakeRows(rows, /*are_deleted=*/true));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    for (const auto& [index, tensor] : filling_) {
      if (tensor.missing == 0) continue;
      return absl::InternalError(absl::StrFormat(
          "tensor %s did not come whole", Quote(model_->layout.spec().tensors(index).name())));
    }
    for (size_t i = 0; !resources_.row_budget.has_disk() && i < model_->tables.size(); ++i) {
      PARAMD_RETURN_IF_ERROR(staged_.delta.tables[i].ReserveRows(*model_->tables[i]));
    }
    staged_.step.model = std::move(model_);
    return absl::OkStatus();
  }

 private:
  // A new tensor, which nobody reads yet.
  struct Filling {
    float* values;
    // Of the whole tensor's elements.
    int64_t missing;
  };

  absl::Status AddTensor(int index, bool has_values) {
    const v1::TensorSpec& spec = model_->layout.spec().tensors(index);
    const DenseTensor::Geometry geometry(model_->layout.blocks(index), resources_.partition,
                                         ShapeOf(spec), kernels::OptimizerTraits());
    const std::string purpose = "tensor " + Quote(spec.name());
    PARAMD_ASSIGN_OR_RETURN(MemoryPool::Reservation reservation,
                            ReserveBesideRows(geometry.MemoryBytes(), purpose, resources_));
    PARAMD_ASSIGN_OR_RETURN(kernels::Memory values,
                            resources_.memory.Allocate(geometry.MemoryBytes(), purpose));
    if (has_values) filling_[index] = {values.floats(), geometry.blocks.elements()};
    model_->tensors.push_back(std::make_shared<DenseTensor>(
        geometry, has_values, resources_.backend, std::move(values), std::move(reservation)));
    return absl::OkStatus();
  }

  // Keeps what of it lies in this shard's blocks.
  absl::Status TakePiece(const v1::Tensor& piece) {
    PARAMD_ASSIGN_OR_RETURN(const int index, model_->layout.FindTensor(piece.name()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count,
                            CountItems(piece.data(), sizeof(float), "elements"));
    const BlockMap& blocks = model_->layout.blocks(index);
    const auto tensor = filling_.find(index);
    if (tensor == filling_.end() || piece.offset() < 0 ||
        piece.offset() > blocks.elements() - count) {
      return absl::InternalError("a piece of tensor " + Quote(piece.name()) + " is out of place");
    }
    tensor->second.missing -= count;
    const int64_t size = blocks.block_elements();
    for (int64_t at = piece.offset(), end = at + count; at < end;) {
      const int64_t block = at / size;
      const int64_t run = std::min(end, (block + 1) * size) - at;
      if (blocks.ShardOfBlock(block) == resources_.partition) {
        std::memcpy(tensor->second.values + block / resources_.partition_count * size + at % size,
                    piece.data().data() + (at - piece.offset()) * sizeof(float),
                    run * sizeof(float));
      }
      at += run;
    }
    return absl::OkStatus();
  }

  absl::Status TakeRows(const v1::Rows& rows, bool are_deleted) {
    PARAMD_ASSIGN_OR_RETURN(const int index, model_->layout.FindTable(rows.table()));
    PARAMD_ASSIGN_OR_RETURN(const int64_t count,
                            model_->CheckIds(index, rows, resources_.partition));
    RowTable& table = *model_->tables[index];
    RowDelta::Batch batch{std::vector<int64_t>(count),
                          std::vector<float>(are_deleted ? 0 : count * table.dim())};
    if (rows.data().size() != batch.values.size() * sizeof(float)) {
      return absl::InternalError("rows of table " + Quote(rows.table()) + " have another width");
    }
    if (count == 0) return absl::OkStatus();
    std::memcpy(batch.ids.data(), rows.ids().data(), rows.ids().size());
    DecodeElements(rows.data().data(), ElementType::kFloat32, batch.values);
    staged_.ids += count;
    if (staged_.is_snapshot) return batch.WriteTo(table);
    return staged_.delta.tables[index].Add(std::move(batch), resources_);
  }

  StagedStep& staged_;
  const ShardResources& resources_;
  std::shared_ptr<Model> model_;
  std::map<int, Filling> filling_;
};

}  // namespace

bool CanBuildOn(const Model* previous, const v1::OpenChangesResponse& changes) {
  if (changes.reset() != v1::RESET_CAUSE_UNSPECIFIED) return true;
  if (previous == nullptr) return false;
  if (changes.id().empty()) return true;
  // A new init changes every absent row of a table, which earlier steps share.
  const auto& before = previous->layout.spec().tables();
  const auto& after = changes.layout().spec().tables();
  return before.size() <= after.size() &&
         std::equal(before.begin(), before.end(), after.begin(), [](const auto& a, const auto& b) {
           return google::protobuf::util::MessageDifferencer::Equals(WithoutRules(a),
                                                                     WithoutRules(b));
         });
}

absl::StatusOr<StagedStep> BuildStep(const serving::StageRequest& request,
                                     std::shared_ptr<const Model> previous, ChangeSource& source,
                                     const ShardResources& resources, const Call& call) {
  const v1::OpenChangesResponse& changes = request.changes();
  StagedStep staged{{.next = changes.next(),
                     .job_id = changes.cursor().job_id(),
                     .step = changes.step(),
                     .position = changes.cursor().position(),
                     .rates = request.rates()},
                    changes.reset() != v1::RESET_CAUSE_UNSPECIFIED};
  staged.step.rates.set_step(changes.step());
  *staged.step.rates.mutable_cursor() = staged.step.cursor();
  if (changes.id().empty() && !staged.is_snapshot) {
    staged.step.model = std::move(previous);
    return staged;
  }
  StepBuilder builder(staged, resources);
  PARAMD_RETURN_IF_ERROR(builder.Begin(changes, staged.is_snapshot ? nullptr : previous.get()));
  PARAMD_RETURN_IF_ERROR(
      source.Read(changes, resources.partition, [&](const v1::ReadChangesResponse& answer) {
        PARAMD_RETURN_IF_ERROR(call.interruption());
        return builder.Take(answer);
      }));
  PARAMD_RETURN_IF_ERROR(builder.Finish());
  return staged;
}

}  // namespace paramd::server
