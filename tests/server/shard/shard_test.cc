#include "server/shard/shard.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "server/checkpoint/data_folder.h"
#include "server/config/placement.h"
#include "server/records/json.h"
#include "server/shard/reads.h"
#include "server/storage/row_budget.h"
#include "tests/support/manual_executor.h"

namespace paramd::server {
namespace {

// A lone shard, whose leader is the test. Each job has one tensor, and SGD at a rate of 1.
class ShardTest : public testing::Test {
 protected:
  static constexpr int64_t kMiB = 1 << 20;
  static constexpr int64_t kFloatsPerMiB = kMiB / 4;

  ShardTest() { shard_.SetRole(ShardRole()); }
  ~ShardTest() override {
    for (const Lane lane : {Lane::kApply, Lane::kLog, Lane::kBulk}) executor_.Release(lane);
    Await(Ending(shard_.DropAll(absl::UnavailableError("stopping"))));
    Await(Ending(tasks_.Stop(absl::UnavailableError("stopping"))));
    EXPECT_EQ(memory_.used_bytes(), 0);
    EXPECT_EQ(executor_.timer_count(), 0);
    RemoveAll(folder_->root()).IgnoreError();
  }

  template <class Value>
  Value Await(Task<Value> task) {
    const Started<Value> started(std::move(task));
    if (!started.done()) executor_.Run();
    return std::move(started.result());
  }

  peer::Record NewRecord() {
    peer::Record record;
    record.set_job("job");
    record.set_job_id(job_id_);
    record.set_position(position_);
    record.set_poll(++last_poll_);
    return record;
  }

  peer::Record StartRecord(int64_t floats, bool has_log) {
    v1::JobSpec spec;
    EXPECT_TRUE(
        FromJson(
            absl::StrCat(R"({"optimizer": {"type": "sgd"}, "tensors": [{"name": "w", "shape": [)",
                         floats, "]}]}"),
            spec)
            .ok());
    spec.set_durability(has_log ? v1::DURABILITY_LOG : v1::DURABILITY_CHECKPOINT);
    peer::Record record = NewRecord();
    *record.mutable_propose()->mutable_start()->mutable_state()->mutable_layout() =
        PlaceTensors(JobConfig::Read(spec, backend_).value().canonical, {}, 1);
    return record;
  }

  // Runs what can run, and gives the verdict on the record if it has come.
  std::optional<peer::Verdict> VerdictOn(const peer::Record& record) {
    executor_.Run();
    for (const peer::Notice& notice : notices_) {
      if (notice.verdict().poll() == record.poll()) return notice.verdict();
    }
    return std::nullopt;
  }

  peer::Verdict Ask(const peer::Record& record) {
    shard_.Receive(record);
    peer::Verdict verdict = VerdictOn(record).value();
    EXPECT_EQ(verdict.failure().message(), "");
    return verdict;
  }

  void Adopt() {
    peer::Record record = NewRecord();
    record.mutable_adopt();
    shard_.Receive(record);
    executor_.Run();
  }

  void Create(int64_t floats, bool has_log = false) {
    ++job_id_;
    position_ = 0;
    Ask(StartRecord(floats, has_log));
    Adopt();
  }

  void Delete() {
    peer::Record record = NewRecord();
    *record.mutable_delete_job()->mutable_cause() = ToFailure(absl::NotFoundError("deleted"));
    shard_.Receive(record);
  }

  std::shared_ptr<ShardJob> job() { return shard_.Find("job", {}).value(); }

  static v1::WriteHeader PushHeader() {
    v1::WriteHeader header;
    header.add_tensors("w");
    return header;
  }

  // Stages a gradient of ones, and returns the record that makes a step of it.
  peer::Record Stage(const std::shared_ptr<Outcome>& outcome) {
    const v1::WriteHeader header = PushHeader();
    const auto model = job()->model().value();
    auto part = Await(StagedPart::Begin(header, model, resources_, nullptr)).value();
    const std::vector<float> ones(model->tensors[0]->geometry().local_elements, 1);
    v1::Chunk chunk;
    chunk.add_dense()->set_name("w");
    chunk.mutable_dense(0)->set_data(ones.data(), ones.size() * sizeof(float));
    const MessageReader message;
    EXPECT_TRUE(part->Add(chunk.dense(), chunk.sparse(), message).ok());
    auto logged = job()->LogPart(header, *part);
    if (logged) {
      EXPECT_TRUE(Await(logged->Add(chunk.dense(), chunk.sparse(), message, call_)).ok());
    }
    EXPECT_TRUE(part->Finish().ok());

    ++position_;
    peer::Record record = NewRecord();
    peer::Commit& commit = *record.mutable_commit();
    commit.set_action(peer::Commit::ACTION_FOLD);
    (*commit.mutable_parts())[0] =
        job()->Stage(std::move(part), std::move(logged), 1, outcome).value();
    commit.mutable_step()->set_index(position_ - 1);
    commit.mutable_step()->add_rates(1);
    commit.mutable_step()->set_divisor(1);
    commit.mutable_result()->set_step(position_);
    return record;
  }

  std::shared_ptr<Outcome> Push() {
    auto outcome = std::make_shared<Outcome>();
    shard_.Receive(Stage(outcome));
    job()->RunLeftTask();
    return outcome;
  }

  static float LastOf(const std::string& floats) {
    float last = 0;
    std::memcpy(&last, &floats[floats.size() - sizeof(last)], sizeof(last));
    return last;
  }

  float LastWeight() {
    TensorList pieces;
    WeightReader::Open({}, job()->model().value())->Read(64 * kMiB, pieces);
    return LastOf(pieces.rbegin()->data());
  }

  ManualExecutor executor_;
  const Call call_{executor_};
  const kernels::Backend& backend_ = *kernels::CpuBackends().front();
  kernels::ThreadPool threads_{1};
  MemoryPool memory_{backend_, 20 * kMiB};
  RowBudget row_budget_{memory_, nullptr};
  StagingGate staging_{memory_};
  const std::unique_ptr<DataFolder> folder_ =
      DataFolder::Open(LocalFileSystem(), absl::StrCat(testing::TempDir(), "shard_test-", getpid()),
                       0)
          .value();
  const ShardResources resources_{0,       1,           executor_, backend_,     threads_,
                                  memory_, row_budget_, staging_,  folder_.get()};
  TaskGroup tasks_{executor_};
  std::vector<peer::Notice> notices_;
  Shard shard_{resources_, tasks_,
               [this](const peer::Notice& notice) { notices_.push_back(notice); }};
  uint64_t job_id_ = 0;
  uint64_t last_poll_ = 0;
  int64_t position_ = 0;
};

TEST_F(ShardTest, AWriterAppliesASmallPushItselfButNotALargeOne) {
  Create(10);
  EXPECT_TRUE(Push()->is_set());
  EXPECT_EQ(executor_.Run(), 0);
  EXPECT_EQ(LastWeight(), -1);

  Create(9 * kFloatsPerMiB);
  const std::shared_ptr<Outcome> large = Push();
  EXPECT_FALSE(large->is_set());
  executor_.Run();
  EXPECT_TRUE(large->is_set());
}

TEST_F(ShardTest, ARecordThatComesAfterItsWriterHasLookedIsStillApplied) {
  Create(10);
  const auto outcome = std::make_shared<Outcome>();
  const peer::Record record = Stage(outcome);
  job()->RunLeftTask();
  shard_.Receive(record);
  executor_.Run();
  EXPECT_TRUE(outcome->is_set());
}

TEST_F(ShardTest, AMissingPartFailsTheJobAndTheLeaderHearsOutsideReceive) {
  Create(10);
  peer::Record record = Stage(std::make_shared<Outcome>());
  ++(*record.mutable_commit()->mutable_parts())[0];
  notices_.clear();
  shard_.Receive(record);
  EXPECT_TRUE(notices_.empty());
  executor_.Run();
  ASSERT_EQ(notices_.size(), 1);
  EXPECT_TRUE(absl::IsDataLoss(FromFailure(notices_[0].failed())));
  EXPECT_TRUE(absl::IsUnavailable(Await(job()->AwaitApplied(0, call_)).status()));
}

TEST_F(ShardTest, ALoggedJobThatIsIdleCostsNothingInTheEnd) {
  Create(10, /*has_log=*/true);
  for (int round = 1; round <= 2; ++round) {
    Push();
    executor_.Run();
    EXPECT_EQ(notices_.back().durable().position(), round);
    EXPECT_LT(executor_.Advance(absl::Minutes(5)), 20);
    EXPECT_EQ(executor_.timer_count(), 0);
  }
}

TEST_F(ShardTest, ANewJobDoesNotQueueBehindBulkWork) {
  executor_.Hold(Lane::kBulk);
  Create(10, /*has_log=*/true);
  EXPECT_TRUE(Push()->is_set());
}

TEST_F(ShardTest, ADeletedJobIsFreedOutsideReceiveAndBeforeTheNextOneStarts) {
  Create(8 * kFloatsPerMiB);
  Delete();
  EXPECT_TRUE(absl::IsNotFound(shard_.Find("job", {}).status()));
  EXPECT_GE(memory_.used_bytes(), 8 * kMiB);
  peer::Record other = StartRecord(8 * kFloatsPerMiB, false);
  other.set_job("other");
  Ask(other);
}

TEST_F(ShardTest, AJobThatFitsDoesNotWaitForTheMemoryOfAnother) {
  const auto slow_release = memory_.AnnounceRelease();
  Create(10);
  EXPECT_TRUE(Push()->is_set());
}

TEST_F(ShardTest, TheFirstWriteOfAJobWaitsForTheMemoryOfTheOneThatItReplaces) {
  Create(8 * kFloatsPerMiB);
  ++job_id_;
  Ask(StartRecord(8 * kFloatsPerMiB, false));
  executor_.Hold(Lane::kApply);
  Adopt();
  const v1::WriteHeader header = PushHeader();
  const Started part(StagedPart::Begin(header, job()->model().value(), resources_, nullptr));
  EXPECT_FALSE(part.done());
  executor_.Release(Lane::kApply);
  executor_.Run();
  EXPECT_TRUE(part.result().ok()) << part.result().status();
}

TEST_F(ShardTest, AStepWithoutMemoryForCopiesWaitsForTheCheckpointWhichKeepsItsOwnStep) {
  Create(8 * kFloatsPerMiB);
  Push();
  executor_.Hold(Lane::kBulk);
  peer::Record save = NewRecord();
  save.mutable_save()->set_checkpoint("20300101T000000Z-00000000");
  shard_.Receive(save);
  executor_.Run();
  const std::shared_ptr<Outcome> second = Push();
  executor_.Run();
  EXPECT_FALSE(second->is_set());

  executor_.Release(Lane::kBulk);
  v1::ReadCheckpointRequest request;
  *request.mutable_checkpoint()->add_files() = VerdictOn(save).value().file();
  EXPECT_TRUE(second->is_set());
  EXPECT_EQ(LastWeight(), -2);

  request.mutable_checkpoint()->set_job("job");
  request.mutable_checkpoint()->set_id(save.save().checkpoint());
  request.add_tensors("w");
  int64_t bytes = 0;
  const CheckpointReads::Send send =
      [&](const v1::ReadCheckpointResponse& response) -> Task<absl::Status> {
    EXPECT_NE(executor_.lane(), Lane::kCalls);
    for (const v1::Tensor& piece : response.weights().dense()) {
      EXPECT_EQ(LastOf(piece.data()), -1);
      bytes += std::ssize(piece.data());
    }
    co_await executor_.SwitchTo(Lane::kCalls);
    co_return absl::OkStatus();
  };
  EXPECT_TRUE(Await(shard_.checkpoint_reads().Read(request, send, call_)).ok());
  EXPECT_EQ(bytes, 8 * kMiB);
}

TEST_F(ShardTest, ASurveyAndAReplayBringBackWhatWasLogged) {
  Create(10, /*has_log=*/true);
  for (int i = 0; i < 3; ++i) Push();
  executor_.Run();
  Delete();

  peer::Record survey = NewRecord();
  survey.mutable_survey()->add_ranges()->set_through(100);
  EXPECT_EQ(Ask(survey).reach(), 3);
  peer::Record start = StartRecord(10, true);
  start.mutable_propose()->mutable_start()->set_epoch(1);
  start.mutable_propose()->mutable_start()->add_replay()->set_through(3);
  EXPECT_EQ(Ask(start).opening_state().step(), 3);
  Adopt();
  EXPECT_EQ(LastWeight(), -3);
}

}  // namespace
}  // namespace paramd::server
