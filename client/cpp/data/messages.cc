#include "client/cpp/data/messages.h"

#include <algorithm>
#include <cmath>

#include "client/cpp/data/buffer_words.h"
#include "client/cpp/data/routing.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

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
  for (const v1::CheckpointFile& file : message.files()) {
    info.bytes += file.bytes();
    for (const v1::CheckpointFile& base : file.bases()) info.base_bytes += base.bytes();
  }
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
  for (const std::string& table : gradient.frozen_tables) push.add_frozen_tables(table);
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

}  // namespace paramd::client
