#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "paramd/v1/service.pb.h"
#include "server/records/records.h"
#include "server/storage/model.h"

// What the part of an edit or a load carries, as service.proto describes it.
namespace paramd::server {

// Checks that the header's options, tensors and tables fit each other and the job.
absl::Status CheckChange(const v1::WriteHeader& header, const Model& model);

// How often `tensor` is sent, which the header has at `place`.
int CopiesSent(const v1::AssignOptions& assign, int place, int tensor, const Model& model);
// The floats that each row of the table brings.
int64_t FloatsPerRow(const v1::AssignOptions& assign, int table, const Model& model);
// The slots that a load of optimizer state sends for a tensor or table of `group`, in their order.
std::vector<v1::StateSchema::Slot> SlotsSent(int group, bool without_average, const Model& model);
// Refuses a negative value in a slot of squares.
absl::Status CheckSquares(const v1::StateSchema::Slot& slot, std::span<const float> values);
// Whether rows bring `updates` and `idle`.
bool RowsHaveCounts(const v1::AssignOptions& assign);

}  // namespace paramd::server
