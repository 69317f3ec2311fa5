#include "server/following/feeder.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/following/job_feed.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// So many jobs are brought at once, so that one's snapshot does not hold up the rest.
constexpr int kFeedThreads = 4;
constexpr absl::Duration kRollInterval = absl::Milliseconds(500);
// After an error the pause doubles up to here. A snapshot costs the trainers much, so one that has
// run out of memory after a long time also waits as long.
constexpr absl::Duration kLongestFeedPause = absl::Seconds(2);

// Logs when something begins to fail, or to fail in another way, and when it works again.
class OutageLog {
 public:
  void Note(const std::string& subject, const absl::Status& outcome) {
    if (std::exchange(code_, outcome.code()) == outcome.code()) return;
    if (outcome.ok()) return spdlog::info("{} works again", subject);
    spdlog::warn("{} fails: {}", subject, std::string(outcome.message()));
  }

 private:
  absl::StatusCode code_ = absl::StatusCode::kOk;
};

class ThreadFeeder final : public Feeder {
 public:
  ThreadFeeder(Options options, Trainers& trainers, ServedJobs& served, Executor& executor)
      : options_(std::move(options)),
        trainers_(trainers),
        served_(served),
        shards_(served, executor, options_.credentials,
                [&trainers] { return trainers.interruption(); }) {
    if (served.shard() != 0) return;
    threads_.emplace_back(&ThreadFeeder::KeepRolling, this);
    for (int i = 0; i < kFeedThreads; ++i) threads_.emplace_back(&ThreadFeeder::KeepFeeding, this);
    for (std::thread& thread : threads_) pthread_setname_np(thread.native_handle(), "follow");
  }

  ~ThreadFeeder() override {
    {
      const absl::MutexLock lock(&mu_);
      is_stopping_ = true;
      changed_.SignalAll();
    }
    trainers_.Interrupt();
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  // Whoever has taken it from `due_` may touch it.
  struct Turn {
    JobFeed feed;
    absl::Duration pause = absl::ZeroDuration();
    OutageLog log = {};
  };

  void KeepRolling() {
    for (absl::Time next = absl::Now(); SleepUntil(next);) {
      next = absl::Now() + kRollInterval;
      const absl::Status status = Contained([this] { return Roll(); });
      if (trainers_.interruption().ok()) shards_log_.Note("calling the other shards", status);
    }
  }

  absl::Status Roll() {
    serving::RollRequest request;
    const absl::StatusOr<std::vector<std::string>> listed = trainers_.ListJobs();
    PARAMD_RETURN_IF_ERROR(trainers_.interruption());
    const std::string subject = "following " + served_.options().follows;
    if (absl::IsUnauthenticated(listed.status()) && !has_listed_) {
      options_.on_refusal(Within(subject, listed.status()));
      return absl::OkStatus();
    }
    trainers_log_.Note(subject, listed.status());
    if (!listed.ok()) {
      request.set_fault(std::string(listed.status().message()));
      return RollShards(request);
    }
    has_listed_ = true;
    std::set<std::string> names;
    for (const std::string& name : *listed) {
      if (options_.jobs.empty() || options_.jobs.contains(name)) names.insert(name);
    }
    request.mutable_jobs()->Assign(names.begin(), names.end());
    request.set_lacks_jobs(names.size() < options_.jobs.size());
    absl::Status status = RollShards(request);
    KeepOnly(names);
    return status;
  }

  absl::Status RollShards(const serving::RollRequest& request) {
    absl::Status status = shards_.Roll(request);
    const absl::MutexLock lock(&mu_);
    absence_ = status;
    return status;
  }

  // While a shard is absent, the trainers would make ever larger copies in vain.
  absl::Status CatchUp(JobFeed& feed) {
    {
      const absl::MutexLock lock(&mu_);
      PARAMD_RETURN_IF_ERROR(absence_);
    }
    return feed.CatchUp();
  }

  void KeepOnly(const std::set<std::string>& names) {
    const absl::MutexLock lock(&mu_);
    std::erase_if(turns_, [&](const auto& one) { return !names.contains(one.first); });
    for (const std::string& name : names) {
      std::shared_ptr<Turn>& turn = turns_[name];
      if (turn != nullptr) continue;
      turn = std::make_shared<Turn>(Turn{JobFeed(name, trainers_, shards_)});
      due_.emplace(absl::Now(), turn);
      changed_.SignalAll();
    }
  }

  void KeepFeeding() {
    while (const std::shared_ptr<Turn> turn = AwaitTurn()) {
      const absl::Time began = absl::Now();
      const absl::Status outcome = Contained([&] { return CatchUp(turn->feed); });
      if (!trainers_.interruption().ok()) return;
      const std::string& name = turn->feed.job();
      if (const std::shared_ptr<ServedJob> job = served_.Find(name)) job->NoteOutcome(outcome);
      // The next roll drops a job that has been deleted.
      if (!absl::IsNotFound(outcome)) turn->log.Note("following job " + Quote(name), outcome);

      absl::Time due = began + options_.interval;
      if (outcome.ok()) {
        turn->pause = absl::ZeroDuration();
      } else {
        turn->pause = std::min(2 * turn->pause + absl::Milliseconds(50), kLongestFeedPause);
        const absl::Time now = absl::Now();
        const bool was_costly = absl::IsResourceExhausted(outcome);
        due = now + std::max(turn->pause, was_costly ? now - began : absl::ZeroDuration());
      }
      const absl::MutexLock lock(&mu_);
      due_.emplace(due, turn);
      changed_.SignalAll();
    }
  }

  // Null once it is stopping.
  std::shared_ptr<Turn> AwaitTurn() {
    const absl::MutexLock lock(&mu_);
    while (!is_stopping_) {
      const absl::Time first = due_.empty() ? absl::InfiniteFuture() : due_.begin()->first;
      if (first > absl::Now()) {
        changed_.WaitWithDeadline(&mu_, first);
      } else if (std::shared_ptr<Turn> turn = due_.extract(due_.begin()).mapped().lock()) {
        return turn;
      }
    }
    return nullptr;
  }

  // False once it is stopping.
  bool SleepUntil(absl::Time time) {
    const absl::MutexLock lock(&mu_);
    return !mu_.AwaitWithDeadline(absl::Condition(&is_stopping_), time);
  }

  const Options options_;
  Trainers& trainers_;
  ServedJobs& served_;
  ServingShards shards_;
  // Only the thread that rolls touches these.
  bool has_listed_ = false;
  OutageLog trainers_log_;
  OutageLog shards_log_;

  absl::Mutex mu_;
  absl::CondVar changed_;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  // Of a shard, at the last roll.
  absl::Status absence_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::shared_ptr<Turn>> turns_ ABSL_GUARDED_BY(mu_);
  std::multimap<absl::Time, std::weak_ptr<Turn>> due_ ABSL_GUARDED_BY(mu_);
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Feeder> Feeder::Start(Options options, Trainers& trainers, ServedJobs& served,
                                      Executor& executor) {
  return std::make_unique<ThreadFeeder>(std::move(options), trainers, served, executor);
}

}  // namespace paramd::server
