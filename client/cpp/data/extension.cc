#include "client/cpp/data/extension.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/data/buffer_calls.h"
#include "client/cpp/data/conversion.h"
#include "client/cpp/data/messages.h"
#include "common/base/status.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"

namespace paramd::client {
namespace {

// The job's values in the declared type, or nothing if that type cannot hold them. Where the job
// has the declared value rounded to float32, the declared one is the exact original.
std::optional<std::vector<std::byte>> InDeclaredType(const NewTensor& declared, const Dtype& type,
                                                     std::span<const float> stored) {
  std::vector<std::byte> values(stored.size() * type.bytes);
  const bool has_originals = declared.typed.bytes.size() == values.size();
  for (size_t i = 0; i < stored.size(); ++i) {
    const std::span<std::byte> value = std::span(values).subspan(i * type.bytes, type.bytes);
    if (has_originals) {
      const auto original = declared.typed.bytes.subspan(i * type.bytes, type.bytes);
      float rounded = 0;
      const absl::Status status =
          Convert(type, original, Float32Dtype(), std::as_writable_bytes(std::span(&rounded, 1)),
                  Rounding::kAny);
      if (status.ok() && rounded == stored[i]) {
        std::ranges::copy(original, value.begin());
        continue;
      }
    }
    const auto from = std::as_bytes(stored.subspan(i, 1));
    if (!Convert(Float32Dtype(), from, type, value, Rounding::kNone).ok()) return std::nullopt;
  }
  return values;
}

absl::Status AdoptDeclaredType(Session& session, const NewTensor& declared,
                               const v1::TensorSpec& spec) {
  PARAMD_ASSIGN_OR_RETURN(const Dtype* type, FindDtype(declared.typed.dtype));
  if (!spec.dtype().empty() || type->is_float32()) return absl::OkStatus();
  std::vector<float> stored(WordCount(spec));
  const Shape shape(spec.shape().begin(), spec.shape().end());
  const DenseOut out{
      spec.name(), {}, shape, {Float32Dtype().name, std::as_writable_bytes(std::span(stored))}};
  const absl::Status status = PullArrays(session, {out}, {}).status();
  // Another worker has just declared it anew.
  if (absl::IsInvalidArgument(status)) return absl::OkStatus();
  PARAMD_RETURN_IF_ERROR(status);
  const std::optional<std::vector<std::byte>> values = InDeclaredType(declared, *type, stored);
  if (!values) return absl::OkStatus();
  // As initial values, so that of two workers that do this the second changes nothing.
  return AssignDeclared(session, {{spec.name(), shape, {}, /*buffer=*/true, {type->name, *values}}},
                        /*initial=*/true);
}

}  // namespace

absl::Status Extend(Session& session, const std::vector<NewTensor>& dense,
                    const std::string& tables) {
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::ExtendJobRequest>());
  request.set_worker_id(session.worker_id);
  ConfigMap form;
  PARAMD_ASSIGN_OR_RETURN(*(*form.mutable_fields())["tables"].mutable_struct_value(),
                          ParseConfigJson(tables));
  PARAMD_ASSIGN_OR_RETURN(const v1::JobSpec spec, ReadJobForm(form));
  *request.mutable_tables() = spec.tables();
  PARAMD_ASSIGN_OR_RETURN(const bool has_values, DeclareTensors(dense, *request.mutable_tensors()));
  request.set_has_initial_values(has_values);

  v1::ExtendJobResponse response;
  PARAMD_RETURN_IF_ERROR(session.AskLeader("ExtendJob", request, response));
  session.AdvanceCursor(response.cursor());
  session.LearnLayout(response.layout());
  if (!response.send_initial_values() || !has_values) return absl::OkStatus();
  return AssignDeclared(session, dense, /*initial=*/true);
}

absl::Status JoinBuffers(Session& session, const std::vector<NewTensor>& declared) {
  if (std::ranges::none_of(declared, &NewTensor::buffer)) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, session.TensorNames());
  const absl::flat_hash_set<std::string> ready(names.begin(), names.end());
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith({}));
  std::vector<NewTensor> missing;
  for (const NewTensor& tensor : declared) {
    if (!tensor.buffer) continue;
    const absl::StatusOr<int> index = layout->FindTensor(tensor.name);
    if (ready.contains(tensor.name) && index.ok() && layout->spec().tensors(*index).buffer()) {
      PARAMD_RETURN_IF_ERROR(AdoptDeclaredType(session, tensor, layout->spec().tensors(*index)));
    } else {
      missing.push_back(tensor);
    }
  }
  return missing.empty() ? absl::OkStatus() : Extend(session, missing, /*tables=*/{});
}

}  // namespace paramd::client
