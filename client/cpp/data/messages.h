#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/types.h"
#include "paramd/v1/service.pb.h"

// Between the protocol's messages and the public structs.
namespace paramd::client {

Rates FromMessage(const v1::Rates& message);
WriteResult FromMessage(const v1::WriteResult& message);
CheckpointInfo FromMessage(const v1::Checkpoint& message);
v1::WriteHeader PushHeader(const Gradient& gradient);

v1::TensorSpec SpecOf(const NewTensor& tensor);
// Checks the tensors and adds them to `specs`. Returns whether they come with values.
absl::StatusOr<bool> DeclareTensors(const std::vector<NewTensor>& tensors,
                                    google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs);
absl::Status CheckInitialRows(const std::vector<RowsIn>& initial, const v1::JobSpec& spec);

}  // namespace paramd::client
