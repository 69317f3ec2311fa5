#include "client/cpp/messages.h"

#include <algorithm>
#include <cmath>

#include "client/cpp/buffer_words.h"
#include "client/cpp/routing.h"
#include "proto/config_json.h"
#include "proto/job_form.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::client {
namespace {

// The server checks these too, but by then a job that is being replaced would be gone.
absl::Status CheckMagnitudes(const std::string& owner, std::span<const float> values) {
  const auto bad = std::find_if(values.begin(), values.end(), [](float value) {
    return !(std::abs(value) <= static_cast<float>(kMaxMagnitude));
  });
  if (bad == values.end()) return absl::OkStatus();
  return Invalid(
      "the initial value of %s at element %d is %s; it must be finite and at most %g in magnitude",
      owner, bad - values.begin(), FormatNumber(*bad), kMaxMagnitude);
}

// As a double, since nothing has checked the shape.
double ElementsOf(const NewTensor& tensor) {
  double elements = 1;
  for (const int64_t extent : tensor.shape) elements *= static_cast<double>(extent);
  return elements;
}

absl::Status CheckInitialValues(const NewTensor& tensor, const Dtype& type) {
  const size_t bytes = BytesIn(tensor).size();
  if (ElementsOf(tensor) * static_cast<double>(type.bytes) != static_cast<double>(bytes)) {
    return Invalid("tensor %s has shape %s, but %s", Quote(tensor.name), FormatShape(tensor.shape),
                   Count(static_cast<int64_t>(bytes / type.bytes), "initial value"));
  }
  if (tensor.buffer) return absl::OkStatus();
  return CheckMagnitudes("tensor " + Quote(tensor.name), tensor.values);
}

template <class Status>
void AddHoldings(const google::protobuf::RepeatedPtrField<v1::Holding>& holdings,
                 std::vector<Status>& list) {
  // A shard that answered later may already have more.
  for (int i = 0; i < holdings.size() && i < std::ssize(list); ++i) {
    list[i].parameters += holdings[i].parameters();
    list[i].memory_bytes += holdings[i].memory_bytes();
    if constexpr (std::is_same_v<Status, TableStatus>) {
      list[i].candidates += holdings[i].candidates();
      list[i].evicted_rows += holdings[i].evicted_rows();
    }
  }
}

JobStatus WithoutHoldings(const std::string& name, const v1::DescribeJobResponse& leader) {
  const v1::JobSpec& spec = leader.layout().spec();
  JobStatus status{name, ConfigToJson(WriteJobForm(spec)), FromMessage(leader.rates())};
  const auto group_of = [&](const v1::Holding& holding) {
    return status.rates.groups[holding.group()].group;
  };
  for (int i = 0; i < spec.tensors_size(); ++i) {
    const v1::TensorSpec& tensor = spec.tensors(i);
    status.tensors.push_back({.name = tensor.name(),
                              .shape = {tensor.shape().begin(), tensor.shape().end()},
                              .buffer = tensor.buffer(),
                              .group = tensor.buffer() ? "" : group_of(leader.tensors(i)),
                              .awaits_values = leader.tensors(i).awaits_values(),
                              .dtype = DtypeOf(tensor).name});
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    status.tables.push_back({.name = spec.tables(i).name(),
                             .dim = spec.tables(i).dim(),
                             .group = group_of(leader.tables(i))});
  }
  for (const v1::WorkerStatus& worker : leader.workers()) {
    status.workers.push_back(
        {worker.worker_id(), worker.has_rank() ? std::optional(worker.rank()) : std::nullopt,
         worker.role() == v1::ROLE_OBSERVER, worker.pushes(), worker.idle_seconds()});
  }
  status.metrics.insert(leader.metrics().begin(), leader.metrics().end());
  status.faults.assign(leader.faults().begin(), leader.faults().end());
  status.disk_wait = leader.disk_wait();
  if (leader.has_rolled_back_to()) status.rolled_back_to = leader.rolled_back_to();
  return status;
}

}  // namespace

Rates FromMessage(const v1::Rates& message) {
  Rates rates{message.step(), message.first_step()};
  for (const v1::GroupRates& group : message.groups()) {
    rates.groups.push_back(
        {group.group(), {group.rates().begin(), group.rates().end()}, group.provisional()});
  }
  return rates;
}

WriteResult FromMessage(const v1::WriteResult& message) {
  WriteResult result{.step = message.step(),
                     .applied = message.applied(),
                     .rates = {message.rates().begin(), message.rates().end()},
                     .repeated = message.repeated(),
                     .steps_lost = message.steps_lost(),
                     .pushes_lost = message.pushes_lost(),
                     .late = message.late(),
                     .workers = message.workers(),
                     .faults = {message.faults().begin(), message.faults().end()}};
  if (message.has_bookmark()) result.bookmark = message.bookmark();
  if (result.rates.contains(kDefaultGroup)) result.rate = result.rates[kDefaultGroup];
  return result;
}

CheckpointInfo FromMessage(const v1::Checkpoint& message) {
  CheckpointInfo info{.job = message.job(),
                      .id = message.id(),
                      .step = message.step(),
                      .tag = message.tag(),
                      .created = absl::FromUnixMicros(message.created_unix_micros()),
                      .shards = message.files_size(),
                      .damage = message.damage()};
  for (const v1::CheckpointFile& file : message.files()) info.bytes += file.bytes();
  return info;
}

v1::WriteHeader PushHeader(const Gradient& gradient) {
  v1::WriteHeader header;
  v1::PushOptions& push = *header.mutable_push();
  if (gradient.weight) push.set_weight(*gradient.weight);
  if (gradient.loss_scale) push.set_loss_scale(*gradient.loss_scale);
  if (gradient.base_step) push.set_base_step(*gradient.base_step);
  if (gradient.bookmark) push.set_bookmark(*gradient.bookmark);
  for (const auto& [group, rate] : gradient.rates) (*push.mutable_rates())[group] = rate;
  return header;
}

v1::TensorSpec SpecOf(const NewTensor& tensor) {
  v1::TensorSpec spec;
  spec.set_name(tensor.name);
  spec.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  spec.set_buffer(tensor.buffer);
  if (tensor.buffer) {
    spec.set_dtype(tensor.typed.dtype.empty() ? Float32Dtype().name : tensor.typed.dtype);
  }
  return spec;
}

absl::StatusOr<bool> DeclareTensors(const std::vector<NewTensor>& tensors,
                                    google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs) {
  const auto is_given = [](const NewTensor& one) { return !BytesIn(one).empty(); };
  const auto is_empty = [](const NewTensor& one) { return ElementsOf(one) == 0; };
  const bool has_values = std::ranges::any_of(tensors, is_given) ||
                          (!tensors.empty() && std::ranges::all_of(tensors, is_empty));
  for (const NewTensor& tensor : tensors) {
    const absl::StatusOr<const Dtype*> type = FindDtype(tensor.typed.dtype);
    if (!type.ok()) return Within(Quote(tensor.name), type.status());
    if (!tensor.buffer && !tensor.typed.dtype.empty()) {
      return Invalid("%s is no buffer, so it takes float32 `values`", Quote(tensor.name));
    }
    if (has_values) PARAMD_RETURN_IF_ERROR(CheckInitialValues(tensor, **type));
    *specs.Add() = SpecOf(tensor);
  }
  return has_values;
}

absl::Status CheckInitialRows(const std::vector<RowsIn>& initial, const v1::JobSpec& spec) {
  if (initial.empty()) return absl::OkStatus();
  v1::JobLayout tables;
  *tables.mutable_spec()->mutable_tables() = spec.tables();
  tables.set_shard_count(1);
  const JobLayout layout(std::move(tables));
  for (const RowsIn& rows : initial) {
    PARAMD_RETURN_IF_ERROR(RouteRows(layout, rows).status());
    const int table = *layout.FindTable(rows.table);
    for (const int64_t id : rows.ids) PARAMD_RETURN_IF_ERROR(layout.CheckId(table, id));
    PARAMD_RETURN_IF_ERROR(CheckMagnitudes("table " + Quote(rows.table), rows.values));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::DescribeJobResponse>> DescribeOnEachShard(
    const Cluster& cluster, v1::DescribeJobRequest request) {
  const absl::Time deadline = cluster.Deadline();
  std::vector<v1::DescribeJobResponse> responses(cluster.shard_count());
  PARAMD_RETURN_IF_ERROR(cluster.Ask("DescribeJob", {{0, &request, responses.data()}}, deadline));
  *request.mutable_cursor() = responses[0].cursor();
  request.set_known_revision(responses[0].layout().revision());
  std::vector<Cluster::Question> questions;
  for (int shard = 1; shard < cluster.shard_count(); ++shard) {
    questions.push_back({shard, &request, &responses[shard]});
  }
  PARAMD_RETURN_IF_ERROR(cluster.Ask("DescribeJob", questions, deadline));
  return responses;
}

absl::StatusOr<JobStatus> DescribeJob(const Cluster& cluster,
                                      const v1::DescribeJobRequest& request) {
  PARAMD_ASSIGN_OR_RETURN(const auto responses, DescribeOnEachShard(cluster, request));
  JobStatus status = WithoutHoldings(request.job(), responses[0]);
  for (const v1::DescribeJobResponse& response : responses) {
    AddHoldings(response.tensors(), status.tensors);
    AddHoldings(response.tables(), status.tables);
  }
  for (TableStatus& table : status.tables) table.rows = table.parameters / table.dim;
  return status;
}

}  // namespace paramd::client
