#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/config/job_revision.h"
#include "server/records/ledger.h"
#include "server/records/records.h"
#include "server/schedule/rate_history.h"

namespace paramd::server {

struct RateQuery {
  // The present step if empty.
  std::optional<int64_t> first_step;
  int64_t count = 1;
  // All groups if empty.
  std::string group;
};

// The answer to a RateQuery before its arithmetic, which can then be done outside a lock.
struct RateExcerpt {
  v1::Rates Evaluate() &&;

  v1::Rates rates;
  int64_t count = 0;
  // By group.
  std::vector<std::vector<RateHistory::Span>> spans;
};

// A job's revision, step, rates and metrics, as a function of its ordered records. The leader and
// each shard keep one. Not thread-safe.
class JobMetadata {
 public:
  // `revision` is that of the state's layout.
  static absl::StatusOr<JobMetadata> Restore(uint64_t job_id, const store::JobState& state,
                                             std::shared_ptr<const JobRevision> revision);

  // `revised` is the revision that the record brings, or null.
  void Apply(const peer::Record& record, std::shared_ptr<const JobRevision> revised);
  // Goes on at the first position of the epoch.
  void BeginEpoch(int64_t epoch) { position_ = StartOfEpoch(epoch); }

  // `ledger` must have had the same records.
  store::JobState Save(const Ledger& ledger) const;
  absl::StatusOr<RateExcerpt> Excerpt(const RateQuery& query) const;

  const std::shared_ptr<const JobRevision>& revision() const { return revision_; }
  int64_t position() const { return position_; }
  int64_t step() const { return step_; }
  // Rises whenever the present rates may have changed.
  int64_t rates_version() const { return rates_version_; }
  const std::map<std::string, double>& metrics() const { return metrics_; }

 private:
  JobMetadata() = default;
  void Jump(const peer::Jump& jump);
  void Revise(std::shared_ptr<const JobRevision> revised);

  uint64_t job_id_ = 0;
  std::shared_ptr<const JobRevision> revision_;
  int64_t position_ = 0;
  int64_t step_ = 0;
  int64_t rates_version_ = 1;
  // By group.
  std::vector<RateHistory> rates_;
  std::map<std::string, double> metrics_;
};

}  // namespace paramd::server
