#pragma once

#include <memory>
#include <string>

#include "server/checkpoint/snapshot.h"
#include "server/checkpoint/temporaries.h"
#include "server/records/records.h"

namespace paramd::server {

// A Save record on one shard, between its two halves.
struct PendingSave {
  // Null if the changes that it asks for are no longer known.
  std::shared_ptr<Snapshot> snapshot;
  ChangeCursor cursor;
  // Only a checkpoint without bases lets the log be trimmed.
  bool has_long_log = false;
  // Then it has nothing to write.
  bool is_standby = false;
};

// In the task that changes the model, at the record's place.
PendingSave BeginSave(const peer::Record& record, const std::shared_ptr<const Model>& model,
                      const ShardResources& resources, bool is_standby);

// Writes the snapshot where the record says: into the data folder, or into a temporary file. For
// Lane::kBulk.
Task<absl::StatusOr<peer::Verdict>> FinishSave(const peer::Record& record, const PendingSave& save,
                                               const ShardResources& resources,
                                               Temporaries& temporaries, const Call& call);

}  // namespace paramd::server
