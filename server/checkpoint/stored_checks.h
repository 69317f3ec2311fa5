#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "server/records/checks.h"
#include "server/records/records.h"
#include "server/storage/model.h"

// A right checksum does not prove that a server wrote the file, and the code that takes up a job
// trusts its numbers. So these fail with DATA_LOSS unless a server could have.
namespace paramd::server {

// These two leave layouts to CheckStoredLayout.
absl::Status CheckStoredManifest(const store::Manifest& manifest);
absl::Status CheckStoredJob(const store::JobFile& file);
// For the next record of a log, in a job that has reached `step` with `model`.
absl::Status CheckStoredRecord(const peer::Record& record, int64_t step, const Model& model,
                               const kernels::Backend& backend);

}  // namespace paramd::server
