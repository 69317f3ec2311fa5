// Runs the fuzz targets without libFuzzer, so that they keep working.

#include "gtest/gtest.h"
#include "spdlog/spdlog.h"
#include "tests/fuzz/folder_input.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/target.h"

namespace paramd::fuzz {
namespace {

class FuzzTest : public testing::TestWithParam<const char*> {};

TEST_P(FuzzTest, AcceptsItsSeedsAndSurvivesTheirMutants) {
  spdlog::set_level(spdlog::level::off);
#if GOOGLE_PROTOBUF_VERSION < 4022000  // Later ones log through Abseil.
  const google::protobuf::LogSilencer silencer;
#endif
  const Target target = kTargets.at(GetParam())();
  int accepted = 0;
  int refused = 0;
  for (const std::string& seed : target.seeds()) {
    ASSERT_EQ(target.run(seed), absl::OkStatus());
    for (int i = 0; i < 50; ++i) {
      ++(target.run(Mutate(*target.type, seed, accepted + refused)).ok() ? accepted : refused);
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Targets, FuzzTest, testing::Values("chunk", "config", "checkpoint", "log"),
                         [](const auto& test) { return test.param; });

server::peer::Record& LastRecordWith(FolderInput& input,
                                     bool (server::peer::Record::*has_kind)() const) {
  server::peer::Record* last = nullptr;
  for (auto& frame : *input.mutable_segments()->rbegin()->mutable_frames()) {
    if ((frame.message().begin().record().*has_kind)()) {
      last = frame.mutable_message()->mutable_begin()->mutable_record();
    }
  }
  return *last;
}

// Each of these has right checksums, but would crash or hang a server, or load wrong weights.
TEST(StoredJobTest, WhatNoServerWouldWriteIsDataLoss) {
  using Record = server::peer::Record;
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  const FolderInput sound = RecordJob(
      R"("optimizer": {"type": "sgd"}, "schedule": "plateau", "durability": "log")", 2, true);
  FolderInput input;
  const auto state = [&] { return input.mutable_manifest()->mutable_state(); };
  const auto commit = [&] { return &LastRecordWith(input, &Record::has_commit); };
  const auto revised = [&] {
    return LastRecordWith(input, &Record::has_adopt)
        .mutable_adopt()
        ->mutable_revision()
        ->mutable_layout();
  };
  const auto move_tensor = [](v1::JobLayout* layout) {
    layout->mutable_placements(0)->set_first_shard(1 - layout->placements(0).first_shard());
  };
  const std::vector<std::function<void()>> faults = {
      [&] { state()->set_step(-1); },
      [&] { state()->set_open_since(-1); },
      [&] { state()->add_awaiting_values(99); },
      [&] { state()->mutable_rates(0)->mutable_spans(0)->set_first_step(kHuge); },
      [&] { state()->mutable_rates(0)->mutable_plateau()->set_bad_reports(kHuge); },
      [&] { move_tensor(state()->mutable_layout()); },
      [&] { input.mutable_manifest()->mutable_checkpoint()->clear_files(); },
      [&] {
        input.mutable_shard_files(0)->set_arrays(
            std::string(sound.shard_files(0).arrays().size(), '\xff'));
      },
      [&] { input.mutable_job()->mutable_epochs(0)->set_number(kHuge); },
      [&] { input.mutable_job()->mutable_first_spec()->clear_mode(); },
      [&] { commit()->mutable_commit()->mutable_step()->set_index(kHuge); },
      [&] { commit()->mutable_commit()->add_initialized(99); },
      [&] { commit()->mutable_save(); },
      [&] { commit()->mutable_cancel_step(); },
      [&] { revised()->set_shard_count(0); },
      [&] { revised()->clear_placements(); },
      [&] { move_tensor(revised()); },
      [&] { revised()->mutable_spec()->mutable_tables(0)->set_dim(9); },
      [&] {
        (*revised()->mutable_spec()->mutable_optimizer()->mutable_fields())["momentum"]
            .set_number_value(0.9);
      },
  };
  const Target target = LogTarget();
  ASSERT_EQ(target.run(sound.SerializeAsString()), absl::OkStatus());
  for (size_t i = 0; i < faults.size(); ++i) {
    input = sound;
    faults[i]();
    const absl::Status status = target.run(input.SerializeAsString());
    EXPECT_TRUE(absl::IsDataLoss(status)) << "fault " << i << " gave " << status;
  }
}

}  // namespace
}  // namespace paramd::fuzz
