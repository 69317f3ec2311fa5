#pragma once

#include <deque>
#include <vector>

#include "tests/simulation/session.h"

namespace paramd::server::simulation {

// The programs that use the jobs. Each runs in a process of its own, and is started again if that
// fails or dies. It must outlive the world's events. Not thread-safe.
class Workers {
 public:
  // Starts each job's workers, and whoever deletes or replaces it.
  Workers(World& world, const Plan& plan, Network& network, std::deque<JobChecker>& checkers);

  void KillOne();
  void FreezeOne(absl::Duration duration);
  // As an operator, who does not mind a refusal.
  void Resize(int nodes);
  void Drain(int node);
  // Kills all workers for good.
  void GiveUp();

  bool HaveBegun() const { return scenes_.front().checker.pushes_begun() > 0; }
  // Whether each has sent the pushes of the plan, successfully or not.
  bool HaveSentAll() const { return sending_ == 0; }
  bool HaveRemovedJobs() const { return removing_ == 0; }
  // Has each worker make pushes until it has done its share of a step, and then end.
  void AskToFinish();
  bool HaveFinished() const { return working_ == 0; }

  // Checks each job, and deletes it.
  Task<> AuditAndDelete();

 private:
  struct Process {
    Process(World& world, const std::string& name, Network::Port& port)
        : executor(world, name, VirtualExecutor::Paces()), port(port) {}

    VirtualExecutor executor;
    Network::Port& port;
    Canceller killed{};
    Call call = Call(executor).Unless(killed);
  };

  struct Worker {
    JobScene& scene;
    int rank;
    int pushes_left = scene.job.pushes_per_worker;
    int spare_pushes = JobPlan::kSparePushes;
    bool has_sent_all = false;
    Process* process = nullptr;
  };

  Process& StartProcess(const std::string& name);
  v1::OpenJobRequest OpeningOf(const JobScene& scene);

  Task<> Work(Worker& worker);
  // Returns whether the worker has finished.
  Task<bool> RunOnce(Worker& worker);
  Task<absl::StatusOr<bool>> Train(Worker& worker, Session& session);
  Task<absl::Status> SendPlannedPushes(Worker& worker, Session& session);
  Task<> AwaitRequestToFinish(const Call& call);
  Task<> Remove(JobScene& scene);
  template <class Response, class Request>
  Task<> Operate(const char* method, Request request, const char* counted);

  World& world_;
  Network& network_;
  std::deque<JobScene> scenes_;
  std::deque<Process> processes_;
  std::deque<Worker> workers_;
  int sending_ = 0;
  int removing_ = 0;
  int working_ = 0;
  bool must_finish_ = false;
  bool has_given_up_ = false;
  Signal asked_to_finish_;
};

}  // namespace paramd::server::simulation
