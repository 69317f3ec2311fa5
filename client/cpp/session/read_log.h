#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "paramd/types.h"

namespace paramd::client {

// At which position in the job's order a worker has read what. An edit names that and not a step,
// since a job that is rolled back passes a step twice. Thread-safe.
class ReadLog {
 public:
  // Of OpenJob's answer, which stands in for reads that have not been made.
  ReadLog(int64_t step, int64_t position) : joined_(position), steps_{{step, position}} {}

  // The job was at `step` at `position`.
  void NoteStep(int64_t step, int64_t position);
  void NoteTensors(const std::vector<DenseOut>& out, int64_t step, int64_t position);
  void NoteRows(std::span<const RowsOut> out, int64_t step, int64_t position);

  // Those of the read at `step`, or else of the last. In doubt they give an earlier position, which
  // erases nobody's update.
  int64_t PositionOfTensor(const std::string& name, std::optional<int64_t> step) const;
  int64_t PositionOfRows(const std::string& table, std::span<const int64_t> ids,
                         std::optional<int64_t> step) const;

 private:
  struct StepStart {
    int64_t step;
    int64_t position;
  };
  struct LastLookup {
    int64_t position = 0;
    std::vector<int64_t> ids;
  };

  int64_t PositionAt(int64_t step, int64_t last_read) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const int64_t joined_;
  mutable absl::Mutex mu_;
  // Where the worker first saw each of the last steps. The oldest first.
  std::deque<StepStart> steps_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, int64_t> tensors_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, LastLookup> tables_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::client
