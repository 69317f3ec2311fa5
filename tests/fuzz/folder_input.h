#pragma once

#include <string>

#include "inputs.pb.h"
#include "server/checkpoint/data_folder.h"

// Turns a job's files into a FolderInput, and back.
namespace paramd::fuzz {

inline constexpr char kCheckpointId[] = "20000101T000000Z-00000000";

// Trains a small job of this configuration on real shards, with every kind of change before and
// after one checkpoint, and returns what they stored.
FolderInput RecordJob(const std::string& settings, int shards, bool takes_checkpoint);

absl::Status WriteFolder(const FolderInput& input, const server::DataFolder& folder);

}  // namespace paramd::fuzz
