#include "server/config/buffer_changes.h"

#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {

v1::JobSpec WithBuffersOf(v1::JobSpec spec, const v1::JobSpec& other) {
  TensorSpecs tensors;
  absl::flat_hash_set<std::string> trained;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    if (tensor.buffer()) continue;
    *tensors.Add() = tensor;
    trained.insert(tensor.name());
  }
  for (const v1::TensorSpec& tensor : other.tensors()) {
    if (tensor.buffer() && !trained.contains(tensor.name())) *tensors.Add() = tensor;
  }
  *spec.mutable_tensors() = std::move(tensors);
  return spec;
}

TensorSpecs KeepingBuffers(TensorSpecs given, const v1::JobSpec& job) {
  absl::flat_hash_map<std::string, const v1::TensorSpec*> buffers;
  for (const v1::TensorSpec& tensor : job.tensors()) {
    if (tensor.buffer()) buffers[tensor.name()] = &tensor;
  }
  for (v1::TensorSpec& tensor : given) {
    if (tensor.buffer() && buffers.contains(tensor.name())) tensor = *buffers[tensor.name()];
  }
  return given;
}

std::vector<int> RedeclaredIn(const v1::JobSpec& after, const v1::JobSpec& before) {
  std::vector<int> changed;
  for (int i = 0; i < before.tensors_size() && i < after.tensors_size(); ++i) {
    if (!HaveSameForm(after.tensors(i), before.tensors(i))) changed.push_back(i);
  }
  return changed;
}

absl::Status ListAssignedBuffers(const JobLayout& layout, v1::WriteHeader& header) {
  TensorSpecs& buffers = *header.mutable_assign()->mutable_buffers();
  PARAMD_RETURN_IF_ERROR(layout.CheckBuffers(buffers));
  absl::flat_hash_set<std::string> unwritten;
  for (const v1::TensorSpec& buffer : buffers) unwritten.insert(buffer.name());
  const absl::flat_hash_set<std::string> listed = unwritten;
  TensorSpecs written;
  for (const std::string& name : header.tensors()) {
    PARAMD_ASSIGN_OR_RETURN(const int index, layout.FindTensor(name));
    const v1::TensorSpec& tensor = layout.spec().tensors(index);
    if (!tensor.buffer()) continue;
    if (!listed.contains(name) && !DtypeOf(tensor).is_float32()) {
      return Invalid("buffer %s is %s, so an assignment must list it in `buffers`", Quote(name),
                     DescribeForm(tensor));
    }
    unwritten.erase(name);
    *written.Add() = tensor;
  }
  if (!unwritten.empty()) {
    return Invalid("the assignment lists buffer %s, but does not carry it",
                   Quote(*unwritten.begin()));
  }
  buffers = std::move(written);
  return absl::OkStatus();
}

}  // namespace paramd::server
