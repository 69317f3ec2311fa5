#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "server/leader/leader.h"
#include "server/records/job_identity.h"

namespace paramd::server {

MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status& status = arg;
  *result_listener << status;
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

using absl::StatusCode;

inline constexpr ReplicaId kReplica0{0};
inline constexpr ReplicaId kReplica1{1};
inline constexpr char kTwoRanks[] = R"("mode": {"type": "sync", "workers": 2})";

// An answer that may not have come yet.
template <class Value>
struct Pending {
  bool is_done() const { return value->has_value(); }
  absl::StatusOr<Value> get() const {
    if (!is_done()) return absl::UnknownError("it has not been answered");
    return std::any_cast<absl::StatusOr<Value>>(*value);
  }
  absl::Status status() const { return get().status(); }

  RequestId id;
  std::shared_ptr<std::any> value;
};

// Plays the leader's world, by hand and in virtual time: shards that agree to everything, and a
// disk that is a few messages. It has one job, and checks the leader's invariants after each event.
class LeaderHarness {
 public:
  static constexpr char kJob[] = "job";

  struct Options {
    ClusterMap map = ClusterMap::OfShards(1);
    bool has_folder = false;
    uint64_t seed = 1;
  };

  explicit LeaderHarness(Options options);
  LeaderHarness() : LeaderHarness(Options()) {}
  ~LeaderHarness();

  // The message is kept.
  template <class Request, class Message>
  Pending<typename Request::Answer> Ask(Message message,
                                        absl::Duration timeout = absl::InfiniteDuration()) {
    const auto kept = std::make_shared<Message>(std::move(message));
    kept_.push_back(kept);
    return Submit(Request{kept.get()}, timeout);
  }
  template <class Request>
  Pending<typename Request::Answer> Submit(Request request,
                                           absl::Duration timeout = absl::InfiniteDuration()) {
    const RequestId id = ++last_request_;
    const std::shared_ptr<std::any> answer = answers_[id] = std::make_shared<std::any>();
    Handle(event::Request{id, now_ + timeout, request});
    return {id, answer};
  }
  void Handle(Event event);
  void Notify(ReplicaId from, peer::Notice notice);
  // Lets the time pass, with each timer on time.
  void Advance(absl::Duration duration);
  // The same with no event at all, as for a process that is stopped.
  void Freeze(absl::Duration duration);

  // Starts a follower as a new process, or connects the same one again.
  void Connect(ReplicaId replica, bool is_new);
  void Disconnect(ReplicaId replica);

  // A request that creates or joins the job, which has one table. `form` is more of its JSON.
  static v1::OpenJobRequest OpenRequest(const std::string& form);
  // The worker's id.
  uint64_t Open(const std::string& form, std::optional<int> rank = std::nullopt,
                double lease_seconds = 0);
  absl::Status Renew(uint64_t worker);
  void Close(uint64_t worker);
  // Commits a push with a part on the leader's node alone, or with `commit`'s receipts too.
  Pending<std::monostate> Push(uint64_t worker, int64_t sequence, v1::PushOptions options = {},
                               v1::Commit commit = {});
  // For the last push, with the result of the last record.
  Pending<v1::WriteResult> Acknowledge();
  Pending<v1::ResolveWriteResponse> Resolve(uint64_t worker, int64_t sequence);
  v1::Receipt ReceiptFor(int partition, int64_t part) const;
  // The node says that its log is synced up to the job's last record.
  void Sync(ReplicaId replica);

  // How many records the follower has been sent.
  int64_t received(ReplicaId replica) const { return received_.at(replica); }
  Leader& leader() { return *leader_; }
  int64_t step() const { return leader_->Stats(kJob, now_).value().step; }
  const peer::Record& last_record() const { return *records.back(); }

  absl::Time now() const { return now_; }
  absl::Time wake_at() const { return wake_at_; }
  // Does the operations that have been held back, and all later ones at once.
  void ReleaseDisk();

  std::vector<SharedRecord> records;
  std::vector<Effects::Mark> marks;
  std::vector<std::string> log;

  // What the test may set.
  bool holds_disk = false;
  bool holds_job_file = false;
  // The next write of job.json shows, but its sync fails.
  bool fails_job_file = false;
  bool refuses_proposals = false;
  // By partition: how far a survey finds each log to reach. Absent for the last record.
  std::map<int, int64_t> log_reach;
  std::optional<LogPoint> stored_mark;
  store::JobFile job_file;
  std::vector<store::Manifest> manifests;

 private:
  peer::Hello HelloOf(ReplicaId replica) const;
  void Feed(Event event);
  void RunFollowers();
  // Does what the node's shard would.
  void Receive(ReplicaId replica, const peer::Record& record);
  void Enqueue(ReplicaId from, peer::Notice notice);
  peer::Notice DurableAt(int64_t position);
  peer::Verdict VerdictOn(const peer::Record& record, int partition) const;
  std::any Perform(const operation::Any& operation);

  const ClusterMap map_;
  bool has_folder_ = false;
  std::unique_ptr<Leader> leader_;
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  absl::Time wake_at_ = absl::InfiniteFuture();
  RequestId last_request_ = 0;
  std::map<RequestId, std::shared_ptr<std::any>> answers_;
  std::vector<std::shared_ptr<const void>> kept_;
  std::deque<Event> events_;
  std::vector<Effects::Operation> held_;

  std::map<ReplicaId, Pending<request::Connect::Answer>> connecting_;
  std::map<ReplicaId, Connection> connections_;
  std::map<ReplicaId, uint64_t> incarnations_;
  // Those that wait for records.
  std::map<ReplicaId, Pending<SentRecords>> feeds_;
  std::map<ReplicaId, int64_t> received_;
  std::map<uint64_t, v1::Membership> memberships_;
  JobIdentity proposed_;
  JobIdentity job_;
  int64_t position_ = 0;
  int64_t last_part_ = 0;
  int64_t last_notice_ = 0;
  std::shared_ptr<StagedWrite> last_write_;
};

}  // namespace paramd::server
