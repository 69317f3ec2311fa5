#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/types.h"

// Optimizer state, loads and edits. docs/clients.md says how those of several workers combine.
namespace paramd {

class CheckpointReader;

// One array of optimizer state, such as "exp_avg". It has its tensor's shape, or [ids, dim]. One
// with a value for each row has the shape [rows].
struct Slot {
  std::string name;
  Shape shape;
  std::vector<float> values;
};

// Loading one without updates and slots resets the tensor's state.
struct TensorState {
  std::string name;
  int64_t updates = 0;
  // For loading, "average" may be absent, and is then the present weights.
  std::vector<Slot> slots = {};
};

// One of each for each id.
struct RowCounts {
  std::vector<int64_t> ids = {};
  std::vector<int64_t> updates = {};
  // The steps since it was last written. For loading it may be empty.
  std::vector<int64_t> idle = {};
};

struct TableState {
  std::string name;
  // Read in ascending order of ids.
  RowCounts rows = {};
  std::vector<Slot> slots = {};
  // The ids that await admission, if the table has "admit_after".
  std::optional<RowCounts> candidates = std::nullopt;
};

struct OptimizerState {
  // If empty, loading leaves the step and the schedules as they are.
  std::optional<int64_t> step = std::nullopt;
  // Opaque text. If empty, loading keeps the job's, without what they did after `step`.
  std::string schedules = {};
  std::vector<TensorState> tensors = {};
  std::vector<TableState> tables = {};
};

// What a table gets. Its rows and its state each come from arrays, or a checkpoint, or stay.
struct TableLoad {
  std::string table;
  // Its `table` is not read. Of an id that repeats, the last row wins.
  std::optional<RowsIn> rows = std::nullopt;
  const TableState* state = nullptr;
  // With the rows comes the checkpoint's init, unless one is given.
  const CheckpointReader* rows_from = nullptr;
  const CheckpointReader* state_from = nullptr;
  // The table's name in the checkpoints, if it is another.
  std::string source_name = {};
  // JSON, as for a table's "init". Without a "key" the table keeps its own.
  std::string init = {};
  // Only checks.
  bool dry_run = false;
};

// What a program has made of weights that it had read.
struct DenseEdit {
  DenseIn after;
  // Not read for a buffer.
  std::span<const float> before;
};

// Of an id that repeats, the last row counts.
struct RowsEdit {
  RowsIn after;
  std::span<const float> before;
};

// The rows that a table with this "init", which must have its "key", starts with.
absl::Status InitialRows(const std::string& init, int64_t dim, std::span<const int64_t> ids,
                         std::span<float> rows);
// The same "init", with the defaults of the keys that it leaves out.
absl::StatusOr<std::string> CompleteInit(const std::string& init);

}  // namespace paramd
