#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/checkpoint/snapshot.h"
#include "server/storage/model.h"

namespace paramd::server {

// What all ways of applying one record do around their changes. Its waits go on in Lane::kApply.
struct Mutation {
  // These come before a tensor changes, and before rows change or go.
  Task<> BeginTensor(int tensor) const;
  Task<> BeginRows(int table, std::span<const int64_t> ids) const;
  // After rows have changed or gone: evicts those that must, and gives their memory back.
  Task<absl::Status> EndRows(int table) const;
  Task<absl::Status> DropAllCandidates(int table) const;
  // The record cannot be refused any more, so this waits until the table's disk works again. It
  // fails if the disk has lost rows.
  Task<absl::Status> RetryOnDisk(int table, absl::FunctionRef<absl::Status()> work) const;

  const Model& model;
  const ShardResources& resources;
  int64_t position = 0;
  // Those that still need what is about to change.
  std::vector<std::shared_ptr<Snapshot>> snapshots = {};
  // Cancelled when the job ends. Null in a replay, which does not wait for a disk.
  const Canceller* stopped = nullptr;
};

}  // namespace paramd::server
