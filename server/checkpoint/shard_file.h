#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file_system.h"
#include "common/form/safetensors.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/checkpoint/verified_file.h"
#include "server/records/checks.h"
#include "server/storage/model.h"

// One shard's file of a checkpoint: a safetensors file, with the job's layout in its metadata.
namespace paramd::server {

Path ShardFilePath(const Path& checkpoint_folder, int shard, int shard_count);

// Where each array starts in such a file.
struct ShardFileMap {
  struct Run {
    int64_t offset = 0;
    int64_t floats = 0;
  };

  struct Tensor {
    DenseTensor::Geometry geometry;
    // F32 [1 + slots, elements]: the shard's blocks end to end, then each slot of their state.
    int64_t values = 0;
    // F32, for a rule that keeps a float for each row: the shard's rows, or all if they span
    // blocks.
    int64_t norms = 0;
    // I64 [1]
    int64_t updates = 0;

    // The runs of a block's image, in order.
    std::vector<Run> RunsOf(int64_t block) const;
  };

  // A table's rows, or its candidates.
  struct Rows {
    int64_t count = 0;
    int64_t image_floats = 0;
    // I64 [count]
    int64_t ids = 0;
    // U32 [count]
    int64_t updates = 0;
    // I64 [count]: the steps since each was written. If absent, none.
    std::optional<int64_t> idle = std::nullopt;
    // F32 [count, image_floats]
    int64_t images = 0;
  };

  struct Table {
    Rows rows;
    Rows candidates;
  };

  // What a file holds of a table.
  struct Counts {
    int64_t rows = 0;
    int64_t candidates = 0;
    bool has_idle = true;
  };

  static constexpr int64_t kFloatBytes = sizeof(float);

  // For a new file. `counts` has one for each table. `start` gets the file's first bytes.
  static absl::StatusOr<ShardFileMap> Plan(const Model& model, int shard,
                                           const std::vector<Counts>& counts, std::string& start);

  std::vector<Tensor> tensors;
  std::vector<Table> tables;
  // Of the whole file, if it is a new one.
  int64_t bytes = 0;
};

// A file that is open for reading, and whose arrays are those that its layout calls for.
// Thread-safe.
struct ShardFile {
  // Anything that is missing or wrong is DATA_LOSS. `sums` are as for VerifiedFile.
  static Task<absl::StatusOr<ShardFile>> Open(FileSystem& files, const Path& checkpoint_folder,
                                              const v1::Checkpoint& checkpoint, int shard,
                                              const kernels::Backend& backend,
                                              VerifiedFile::BlockSums sums, BulkWork& work);
  static absl::StatusOr<ShardFile> Read(VerifiedFile file, const v1::Checkpoint& checkpoint,
                                        int shard, const kernels::Backend& backend);

  VerifiedFile file;
  int shard;
  JobLayout layout;
  JobConfig config;
  ShardFileMap map;
};

}  // namespace paramd::server
