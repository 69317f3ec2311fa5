#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "paramd/changes.h"
#include "paramd/state.h"
#include "paramd/types.h"

namespace paramd {

namespace client {
class Session;
class Watch;
}  // namespace client

// A job's rates: first the present ones, then each change. Not thread-safe.
class RateWatcher {
 public:
  // After DEADLINE_EXCEEDED it can be called again.
  absl::StatusOr<Rates> Next(absl::Duration timeout = absl::InfiniteDuration());

 private:
  friend class Job;
  explicit RateWatcher(std::shared_ptr<client::Watch> watch) : watch_(std::move(watch)) {}

  std::shared_ptr<client::Watch> watch_;
};

// Reads all rows of a table, in no order. A row that the table holds throughout comes once, and any
// other at most once. Not thread-safe.
class RowScanner {
 public:
  // About 1 MiB of rows, or none at the end. After an error, start a new scan.
  absl::StatusOr<RowBatch> Next();

 private:
  friend class CheckpointReader;
  friend class Job;
  explicit RowScanner(std::function<absl::StatusOr<RowBatch>()> next) : next_(std::move(next)) {}

  std::function<absl::StatusOr<RowBatch>()> next_;
};

// A change to one group of a running job. Both texts are JSON objects.
struct GroupChange {
  // May be empty if the job has only the default group.
  std::string group = {};
  // Keys to lay over the present ones.
  std::string optimizer = {};
  // Replaces the schedule; "{}" is a constant rate. It sees the job's step, and does not restart.
  std::optional<std::string> schedule = std::nullopt;
  std::optional<bool> frozen = std::nullopt;
};

// One worker's opening of a job. Copies share it, and the last one to go closes it.
//
// Thread-safe. Writes (pushes, assignments and deletions) take effect in the order of their calls,
// on all shards or on none, and once although lost connections are retried. A read sees every write
// that has returned. A write that fails has changed nothing, unless its code is UNAVAILABLE,
// DEADLINE_EXCEEDED or that of ClientOptions::interrupt; then Resolve tells.
class Job {
 public:
  const std::string& name() const;
  // Whether this opening created the job.
  bool created() const;
  std::optional<int> rank() const;
  // The type of this opening's compression, or "none".
  std::string compression() const;
  // The step at which it was opened, and what the user should be told, such as a pattern that
  // matches nothing.
  int64_t opening_step() const;
  const std::vector<std::string>& warnings() const;
  // That of this rank's last applied push, when the job was opened.
  const std::optional<std::string>& bookmark() const;

  // In a sync job these return when the step has closed.
  absl::StatusOr<WriteResult> Push(const Gradient& gradient) const;
  absl::StatusOr<WriteResult> PushPull(const Gradient& gradient, const std::vector<DenseOut>& out,
                                       ReadOptions options = {}) const;
  // Also reads rows on the same call, such as those of the next batch, as they are after the push.
  absl::StatusOr<WriteResult> PushLookup(const Gradient& gradient, const std::vector<RowsOut>& rows,
                                         const std::vector<DenseOut>& out = {},
                                         ReadOptions options = {}) const;
  // Stands in for a push, so that sync peers need not wait.
  absl::StatusOr<WriteResult> Skip(const std::vector<DenseOut>& out = {}) const;
  // Overwrites weights. Optimizer state stays as it is.
  absl::StatusOr<WriteResult> Assign(const std::vector<DenseIn>& dense,
                                     const std::vector<RowsIn>& sparse = {}) const;
  // Overwrites buffers, which take the shape and type that they have here. Those that the job lacks
  // are added first.
  absl::Status ReplaceBuffers(const std::vector<NewTensor>& buffers) const;
  // The rows lose their optimizer state, and read as their initial values again.
  absl::StatusOr<WriteResult> DeleteRows(const std::string& table,
                                         std::span<const int64_t> ids) const;
  // The result of the latest write, or nothing if it was not applied and never will be.
  absl::StatusOr<std::optional<WriteResult>> Resolve() const;

  // These return a step that all that was read has reached.
  absl::StatusOr<int64_t> Pull(const std::vector<DenseOut>& out, ReadOptions options = {}) const;
  absl::StatusOr<int64_t> Lookup(const std::vector<RowsOut>& out, ReadOptions options = {}) const;
  RowScanner ScanRows(const std::string& table, ReadOptions options = {}) const;
  // What has changed since a cursor. The shards copy it, so training never waits for the reader.
  ChangeReader Changes(ChangeOptions options = {}) const;

  // Of one step. `names` picks tensors and tables.
  absl::StatusOr<OptimizerState> ReadOptimizerState(
      const std::optional<std::vector<std::string>>& names = std::nullopt) const;
  // Checks all of it. Then sets the state of its tensors, the step and the schedules in one write,
  // and loads that of each table. Weights stay, and so do other workers. False if some of it
  // gave way to another worker's load.
  absl::StatusOr<bool> LoadOptimizerState(const OptimizerState& state, bool dry_run = false) const;
  // Checks all of it, then sends it in many writes. If one fails, load the table again. False as
  // for LoadOptimizerState.
  absl::StatusOr<bool> LoadTable(const TableLoad& load) const;
  // A table's "init" as JSON, always with its "key".
  absl::StatusOr<std::string> Initializer(const std::string& table) const;
  // Sets weights that no other worker has changed since `base_step`, by default that of the last
  // reads, and adds the difference to the rest. True if it is sure that the job now has `after`.
  absl::StatusOr<bool> Edit(const std::vector<DenseEdit>& dense,
                            const std::vector<RowsEdit>& sparse = {},
                            std::optional<int64_t> base_step = std::nullopt) const;
  // In a sync job, waits until the other ranks are in this call too, or have pushed. A rank that
  // reads rows, changes them and then calls this cannot have read a peer's edit that followed it.
  absl::Status AwaitPeers() const;
  // In a job with "grace", waits up to 10 s until a step has its quorum without this rank. Returns
  // how many steps came before that one, which is at least `first_step`.
  absl::StatusOr<std::optional<int64_t>> AwaitQuorum(int64_t first_step = 0) const;

  // With compression: what the job has not had of this worker's gradients, and gets with its next
  // pushes. That includes all of a push that was late, or has failed other than as invalid.
  absl::Status ReadResiduals(const std::vector<DenseOut>& out) const;
  absl::Status LoadResiduals(const std::vector<DenseIn>& residuals) const;

  // These push and read in the background. A future waits for its call when it is destroyed.
  std::future<absl::StatusOr<WriteResult>> PushAsync(Gradient gradient) const;
  std::future<absl::StatusOr<WriteResult>> PushPullAsync(Gradient gradient,
                                                         std::vector<DenseOut> out,
                                                         ReadOptions options = {}) const;
  std::future<absl::StatusOr<int64_t>> PullAsync(std::vector<DenseOut> out,
                                                 ReadOptions options = {}) const;
  std::future<absl::StatusOr<int64_t>> LookupAsync(std::vector<RowsOut> out,
                                                   ReadOptions options = {}) const;

  // Steps applied so far.
  absl::StatusOr<int64_t> Step() const;
  // The rate for the next update, or for `step`.
  absl::StatusOr<double> LearningRate(std::optional<int64_t> step = std::nullopt,
                                      const std::string& group = "default") const;
  absl::StatusOr<Rates> LearningRates(const RateQuery& query = {}) const;
  RateWatcher WatchLearningRate() const;
  // Returns once the job has applied `step` steps. By default it waits for the step timeout, which
  // starts again after a recovery.
  absl::StatusOr<Rates> WaitForStep(int64_t step,
                                    std::optional<absl::Duration> timeout = std::nullopt) const;
  // Moves a job without tensors or tables on to `step`, but never back.
  absl::StatusOr<Rates> AdvanceTo(int64_t step) const;
  // Drives the plateau schedules that monitor `name`. Returns the rates after it.
  absl::StatusOr<Rates> ReportMetric(double value, const std::string& name = "loss") const;

  struct Reconfiguration {
    // The first step that uses the change.
    int64_t step = 0;
    std::vector<std::string> warnings;
  };
  absl::StatusOr<Reconfiguration> Configure(const GroupChange& change) const;
  // Adds what the job lacks. `tables` is JSON, such as {"items": {"dim": 64}}. A buffer that
  // has another shape or type in the job is declared anew, with these values.
  absl::Status Extend(const std::vector<NewTensor>& dense, const std::string& tables = {}) const;

  // Returns once the present step is on disk, within the step timeout. Training goes on meanwhile.
  absl::StatusOr<CheckpointInfo> Checkpoint(const std::string& tag = {}) const;

  absl::StatusOr<JobStatus> Describe() const;
  // The dense tensors that can be pulled now, buffers too.
  absl::StatusOr<std::vector<std::string>> TensorNames() const;
  // For a buffer that another worker has declared anew, these are right after TensorNames, and
  // after any call that names the buffer.
  absl::StatusOr<Shape> TensorShape(const std::string& name) const;
  absl::StatusOr<std::string> TensorDtype(const std::string& name) const;
  absl::StatusOr<int64_t> TableDim(const std::string& name) const;

  // Gives up the worker's seat. Later calls fail; the job lives on.
  void Close() const;

 private:
  friend class Client;
  explicit Job(std::shared_ptr<client::Session> session) : session_(std::move(session)) {}

  std::shared_ptr<client::Session> session_;
};

}  // namespace paramd
