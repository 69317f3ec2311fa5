#include "tests/server/leader/leader_harness.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/form/config_json.h"
#include "common/form/job_form.h"
#include "server/records/ledger.h"

namespace paramd::server {
namespace {

constexpr uint64_t kLeaderIncarnation = 99;
constexpr uint64_t kDigest = 5;

template <class Result>
Result EmptyResult() {
  if constexpr (std::is_same_v<Result, absl::Status>) {
    return absl::OkStatus();
  } else {
    return typename Result::value_type();
  }
}

}  // namespace

LeaderHarness::LeaderHarness(Options options) : map_(std::move(options.map)) {
  incarnations_[map_.leader()] = kLeaderIncarnation;
  Leader::Options leader{HelloOf(map_.leader()), map_, *kernels::CpuBackends().front(),
                         std::nullopt, options.seed};
  if (options.has_folder) leader.folder.emplace();
  has_folder_ = options.has_folder;
  leader_ = std::make_unique<Leader>(std::move(leader));
  Handle(event::Start());
  for (int i = 0; i < map_.replica_count(); ++i) {
    if (ReplicaId{i} != map_.leader()) Connect(ReplicaId{i}, /*is_new=*/true);
  }
}

LeaderHarness::~LeaderHarness() {
  connections_.clear();
  Handle(event::Stop());
  ReleaseDisk();
  EXPECT_TRUE(leader_->is_idle());
  EXPECT_TRUE(answers_.empty());
}

peer::Hello LeaderHarness::HelloOf(ReplicaId replica) const {
  peer::Hello hello;
  hello.set_shard(IndexOf(replica));
  for (int i = 0; i < map_.replica_count(); ++i) hello.add_peers(absl::StrCat("node", i));
  hello.set_advertised_address(hello.peers(IndexOf(replica)));
  hello.set_incarnation(incarnations_.at(replica));
  if (has_folder_) hello.mutable_folder()->set_has_jobs(true);
  return hello;
}

void LeaderHarness::Connect(ReplicaId replica, bool is_new) {
  if (is_new) ++incarnations_[replica];
  const auto answer = Ask<request::Connect>(HelloOf(replica));
  connecting_.emplace(replica, answer);
  Handle(event::Timer());
}

void LeaderHarness::Disconnect(ReplicaId replica) {
  const Connection connection = connections_.extract(replica).mapped();
  feeds_.erase(replica);
  Handle(event::Disconnected{connection});
}

void LeaderHarness::Handle(Event event) {
  events_.push_back(std::move(event));
  while (!events_.empty()) {
    Event next = std::move(events_.front());
    events_.pop_front();
    Feed(std::move(next));
    RunFollowers();
  }
}

void LeaderHarness::Feed(Event event) {
  Effects effects = leader_->Handle(std::move(event), now_);
  EXPECT_EQ(leader_->CheckInvariants(), absl::OkStatus());
  EXPECT_GT(effects.wake_at, now_);
  wake_at_ = effects.wake_at;
  for (const Effects::LogLine& line : effects.log) log.push_back(line.text);
  for (const SharedRecord& record : effects.records) {
    records.push_back(record);
    if (record->position() != 0) position_ = record->position();
    Receive(map_.leader(), *record);
  }
  for (Effects::Answer& answer : effects.answers) {
    *answers_.extract(answer.request).mapped() = std::move(answer.value);
    if (answer.mark) marks.push_back(*answer.mark);
  }
  for (Effects::Operation& operation : effects.operations) {
    if ((holds_disk && !std::holds_alternative<operation::Compute>(operation.body)) ||
        (holds_job_file && std::holds_alternative<operation::WriteJob>(operation.body))) {
      held_.push_back(std::move(operation));
    } else {
      events_.emplace_back(event::OperationDone{operation.id, Perform(operation.body)});
    }
  }
}

void LeaderHarness::RunFollowers() {
  std::erase_if(connecting_, [this](const auto& entry) {
    const auto& [replica, answer] = entry;
    if (!answer.is_done()) return false;
    connections_[replica] = answer.get().value().connection;
    received_[replica] = answer.get()->welcome.received();
    return true;
  });
  for (const auto& [replica, connection] : connections_) {
    const auto feed = feeds_.find(replica);
    if (feed != feeds_.end()) {
      if (!feed->second.is_done()) continue;
      const SentRecords batch = feed->second.get().value();
      for (peer::Record record; const auto& sent : batch) {
        ASSERT_TRUE(record.ParseFromString(sent->bytes));
        Receive(replica, record);
      }
      events_.emplace_back(
          event::RecordsReceived{connection, received_[replica] += std::ssize(batch)});
    }
    const RequestId id = ++last_request_;
    feeds_[replica] = {id, answers_[id] = std::make_shared<std::any>()};
    events_.emplace_back(
        event::Request{id, absl::InfiniteFuture(), request::NextRecords{connection}});
  }
}

void LeaderHarness::Receive(ReplicaId replica, const peer::Record& record) {
  if (record.propose().has_start()) {
    const peer::Start& start = record.propose().start();
    proposed_ = {record.job(), record.job_id(), start.epoch(), start.secret()};
  }
  if (record.has_adopt() && !record.adopt().has_revision()) {
    job_ = proposed_;
    if (replica == map_.leader()) position_ = StartOfEpoch(job_.epoch);
    Enqueue(replica, DurableAt(StartOfEpoch(job_.epoch)));
  }
  if (record.poll() == 0) return;
  peer::Notice notice;
  *notice.mutable_verdict() = VerdictOn(record, map_.PartitionOf(replica));
  Enqueue(replica, notice);
}

peer::Verdict LeaderHarness::VerdictOn(const peer::Record& record, int partition) const {
  peer::Verdict verdict;
  verdict.set_poll(record.poll());
  if (record.has_propose() && refuses_proposals && partition == map_.partition_count() - 1) {
    *verdict.mutable_failure() = ToFailure(absl::ResourceExhaustedError("no memory"));
  }
  verdict.set_reach(log_reach.contains(partition) ? log_reach.at(partition) : position_);
  verdict.set_log_end("its log ends");
  if (!record.propose().has_start()) return verdict;

  // A replay, as far as the leader can tell.
  const peer::Start& start = record.propose().start();
  store::JobState& state = *verdict.mutable_opening_state() = start.state();
  Ledger ledger(state);
  for (const SharedRecord& logged : records) {
    const auto holds = [&](const peer::LogRange& range) {
      return logged->position() > range.after() && logged->position() <= range.through();
    };
    if (logged->has_save() || std::ranges::none_of(start.replay(), holds)) continue;
    ledger.Apply(*logged);
    state.set_position(logged->position());
    if (logged->commit().has_step()) state.set_step(logged->commit().step().index() + 1);
  }
  state.clear_writers();
  ledger.Save(state);
  return verdict;
}

std::any LeaderHarness::Perform(const operation::Any& operation) {
  const auto perform = [this]<class Operation>(const Operation& op) -> typename Operation::Result {
    if constexpr (std::is_same_v<Operation, operation::Compute>) return op.function();
    if constexpr (std::is_same_v<Operation, operation::ReadJob>) return job_file;
    if constexpr (std::is_same_v<Operation, operation::ListCheckpoints>) return manifests;
    if constexpr (std::is_same_v<Operation, operation::ReadAcknowledgedMark>) return stored_mark;
    if constexpr (std::is_same_v<Operation, operation::WriteJob>) {
      job_file = op.file;
      if (std::exchange(fails_job_file, false)) return absl::InternalError("the sync failed");
    }
    if constexpr (std::is_same_v<Operation, operation::PublishCheckpoint>) {
      manifests.push_back(op.manifest);
    }
    return EmptyResult<typename Operation::Result>();
  };
  return std::visit([&](const auto& op) { return std::any(perform(op)); }, operation);
}

void LeaderHarness::ReleaseDisk() {
  holds_disk = holds_job_file = false;
  for (const Effects::Operation& operation : std::exchange(held_, {})) {
    Handle(event::OperationDone{operation.id, Perform(operation.body)});
  }
}

void LeaderHarness::Enqueue(ReplicaId from, peer::Notice notice) {
  notice.set_job(job_.name);
  notice.set_job_id(job_.id);
  notice.set_epoch(job_.epoch);
  const auto kept = std::make_shared<peer::Notice>(std::move(notice));
  kept_.push_back(kept);
  events_.emplace_back(event::Notice{from, kept.get()});
}

void LeaderHarness::Notify(ReplicaId from, peer::Notice notice) {
  Enqueue(from, std::move(notice));
  Handle(event::Timer());
}

peer::Notice LeaderHarness::DurableAt(int64_t position) {
  peer::Notice notice;
  notice.mutable_durable()->set_number(++last_notice_);
  notice.mutable_durable()->set_position(position);
  return notice;
}

void LeaderHarness::Sync(ReplicaId replica) { Notify(replica, DurableAt(position_)); }

void LeaderHarness::Advance(absl::Duration duration) {
  const absl::Time end = now_ + duration;
  while (wake_at_ <= end) {
    now_ = wake_at_;
    Handle(event::Timer());
  }
  now_ = end;
}

void LeaderHarness::Freeze(absl::Duration duration) {
  now_ += duration;
  Handle(event::Timer());
}

v1::OpenJobRequest LeaderHarness::OpenRequest(const std::string& form) {
  const std::string json =
      absl::StrCat(R"({"optimizer": {"type": "sgd", "lr": 0.5}, "tables": {"t": {"dim": 1}})",
                   form.empty() ? "" : ", ", form, "}");
  v1::OpenJobRequest request;
  request.set_job(kJob);
  *request.mutable_spec() = ReadJobForm(ParseConfigJson(json).value()).value();
  return request;
}

uint64_t LeaderHarness::Open(const std::string& form, std::optional<int> rank,
                             double lease_seconds) {
  v1::OpenJobRequest request = OpenRequest(form);
  if (rank) request.set_rank(*rank);
  request.set_lease_seconds(lease_seconds);
  const v1::OpenJobResponse response = Ask<request::OpenJob>(request).get().value();
  memberships_[response.worker_id()] = response.membership();
  return response.worker_id();
}

absl::Status LeaderHarness::Renew(uint64_t worker) {
  v1::RenewLeaseRequest request;
  request.set_job(kJob);
  *request.mutable_membership() = memberships_.at(worker);
  return Ask<request::RenewLease>(request).status();
}

void LeaderHarness::Close(uint64_t worker) {
  v1::CloseWorkerRequest request;
  request.set_job(kJob);
  request.set_worker_id(worker);
  EXPECT_EQ(Ask<request::CloseWorker>(request).status(), absl::OkStatus());
}

Pending<std::monostate> LeaderHarness::Push(uint64_t worker, int64_t sequence,
                                            v1::PushOptions options, v1::Commit commit) {
  const auto header = std::make_shared<v1::WriteHeader>();
  header->set_job(kJob);
  header->mutable_id()->set_worker_id(worker);
  header->mutable_id()->set_sequence(sequence);
  *header->mutable_push() = std::move(options);
  const auto receipts = std::make_shared<v1::Commit>(std::move(commit));
  last_write_ = std::make_shared<StagedWrite>(StagedWrite{
      {header.get(), job_.id, job_.epoch}, {}, kDigest, 0, ++last_part_, receipts.get()});
  kept_.insert(kept_.end(), {header, receipts, last_write_});
  return Submit(request::CommitWrite{last_write_.get()});
}

Pending<v1::WriteResult> LeaderHarness::Acknowledge() {
  return Submit(request::AcknowledgeWrite{last_write_.get(), &last_record().commit().result()});
}

Pending<v1::ResolveWriteResponse> LeaderHarness::Resolve(uint64_t worker, int64_t sequence) {
  v1::ResolveWriteRequest request;
  request.set_job(kJob);
  request.mutable_id()->set_worker_id(worker);
  request.mutable_id()->set_sequence(sequence);
  return Ask<request::ResolveWrite>(request);
}

v1::Receipt LeaderHarness::ReceiptFor(int partition, int64_t part) const {
  v1::Receipt receipt;
  receipt.set_shard(partition);
  receipt.set_part(part);
  receipt.set_epoch(job_.epoch);
  receipt.set_seal(job_.Seal(kDigest, partition, part));
  return receipt;
}

}  // namespace paramd::server
