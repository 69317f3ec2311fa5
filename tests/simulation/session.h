#pragma once

#include <string>
#include <vector>

#include "tests/simulation/change_copy.h"
#include "tests/simulation/job_checker.h"
#include "tests/simulation/network.h"

namespace paramd::server::simulation {

// What the clients of one job's name share.
struct JobScene {
  World& world;
  const Plan& plan;
  const JobPlan& job;
  JobChecker& checker;
  v1::JobSpec spec = SpecOf(job);
  // A deletion or replacement has been sent, and so may yet take effect.
  bool may_be_removed = false;
  // Those that have been acknowledged with a tag.
  std::vector<v1::Checkpoint> tagged{};
  // What the last reader of changes has come to.
  ChangeCopy copy{};
};

// One opening of a job. It shows the checker all that it is told, and the errors that it returns
// are those that a client must expect. Not thread-safe.
class Session {
 public:
  // No wait outlasts `call`.
  Session(JobScene& scene, Dialer& dialer, const Call& call, absl::Duration timeout)
      : scene_(scene),
        world_(scene.world),
        call_(call),
        dialer_(dialer),
        client_(dialer, call, timeout) {}

  const ModelClient& client() const { return client_; }

  Task<absl::Status> Open(const v1::OpenJobRequest& request);
  // Nothing else may be done before. Sends the initial values if the job asks for them.
  Task<absl::Status> FinishOpening();
  // Returns whether the push has joined a step.
  Task<absl::StatusOr<bool>> Push();
  Task<absl::Status> Run(Errand errand);
  Task<absl::Status> DeleteJob();

  // For the end of a history: checks that all that has been acknowledged is there.
  Task<absl::Status> Audit();

 private:
  absl::Status Expected(const absl::Status& status);
  JobChecker::Owed& owed() { return scene_.checker.owed(client_.cursor().job_id()); }
  int BeginPush(Places places);
  void SeeResult(int push, const v1::Progress& seen, const v1::WriteResult& result);

  Task<absl::Status> AssignInitial(const Values& values);
  Task<absl::Status> Pull();
  Task<absl::Status> Lookup();
  Task<absl::Status> ReportMetric();
  Task<absl::Status> Checkpoint();
  Task<absl::Status> Snapshot();
  Task<absl::Status> ReadChanges();
  Task<absl::Status> ReadCheckpoint(const v1::Checkpoint& checkpoint);
  Task<absl::Status> Extend();
  Task<absl::Status> Configure();
  Task<absl::Status> AbandonPush();
  Task<absl::Status> PushNotANumber();
  Task<absl::Status> AuditSettings();
  Task<absl::Status> AuditCheckpoints();

  JobScene& scene_;
  World& world_;
  const Call call_;
  Dialer& dialer_;
  ModelClient client_;
  // Whether the job that it opens is stored, and no removal was under way when it began.
  const bool began_safe_ =
      scene_.plan.storage != Plan::Storage::kInMemory && !scene_.may_be_removed;
  // That of the weights that the next gradient comes from.
  int64_t base_step_ = 0;
  // Those that Progress::accumulated counts.
  std::vector<int> open_pushes_;
  int64_t metrics_reported_ = 0;
};

}  // namespace paramd::server::simulation
