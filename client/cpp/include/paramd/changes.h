#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/types.h"

// What has changed in a job's weights. docs/exports.md shows how to keep a copy with it.
namespace paramd {

namespace client {
class ChangeFeed;
}

// Why a reader gets all of a job, and must first drop what it has.
enum class Reset {
  kNone,
  kNoCursor,
  // The shards no longer remember all that was deleted since the cursor.
  kTooOld,
  // A recovery has undone changes that the reader has seen.
  kUndone,
  // The cursor is of another job, such as one that this has replaced.
  kReplaced,
};

// "no_cursor", "too_old", "undone" or "replaced". Empty for kNone.
const char* NameOf(Reset reset);

struct ChangeOptions {
  // The cursor of a Change or of an export. If it is empty, all of the job comes.
  std::string since = {};
  // Wait for further changes, in place of ending at the present step.
  bool follow = false;
  // Read the weight averages, of the tensors and tables that keep one.
  bool average = false;
};

// A whole tensor or buffer.
struct ChangedTensor {
  Shape shape;
  // As in Typed. Only a buffer can have another than "float32".
  std::string dtype;
  std::vector<std::byte> bytes;
};

// A few MiB of changes, or more if a tensor is larger. It may name what has not changed, and may
// delete ids that the reader has never had.
struct Change {
  // For ChangeOptions::since, once this has been applied. Until `complete` it leads back to the
  // last complete step, and is empty if the reader has none.
  std::string cursor;
  // The step that the reader has once a change is `complete`. Until then it has a mix of steps.
  int64_t step = 0;
  bool complete = false;
  // If set, drop everything before applying this.
  Reset reset = Reset::kNone;
  std::map<std::string, ChangedTensor> dense = {};
  std::map<std::string, RowBatch> rows = {};
  // The ids that were deleted or evicted, which read as their initial values again.
  std::map<std::string, std::vector<int64_t>> deleted = {};
};

// Goes on across restarts of the shards. Not thread-safe.
class ChangeReader {
 public:
  // Nothing at the end, which follows a complete change. After an error it can be called again.
  absl::StatusOr<std::optional<Change>> Next();

 private:
  friend class Job;
  explicit ChangeReader(std::shared_ptr<client::ChangeFeed> feed) : feed_(std::move(feed)) {}

  std::shared_ptr<client::ChangeFeed> feed_;
};

}  // namespace paramd
