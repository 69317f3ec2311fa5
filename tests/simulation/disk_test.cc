// The simulation finds a missing sync only if its disk really loses what was not synced.

#include "tests/simulation/disk.h"

#include <set>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace paramd::server::simulation {
namespace {

using testing::UnorderedElementsAre;

constexpr char kFileOnDisk[] = "/data/file";
constexpr int64_t kSector = FileContent::kSectorBytes;

// What the file may hold after `work` and a power cut: the first letter of each sector.
std::set<std::string> OutcomesOf(const std::function<void(Mount&)>& work) {
  std::set<std::string> outcomes;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    World world(seed, /*traces=*/false);
    Disk disk(world, {});
    Mount before(disk);
    work(before);
    before.CutOff();
    disk.LosePower();
    const absl::StatusOr<std::string> bytes = Mount(disk).ReadWholeFile(kFileOnDisk);
    std::string outcome = bytes.ok() ? "" : "missing";
    for (size_t at = 0; bytes.ok() && at < bytes->size(); at += kSector) outcome += (*bytes)[at];
    outcomes.insert(outcome);
  }
  return outcomes;
}

std::string TwoSectorsOf(char letter) { return std::string(2 * kSector, letter); }

TEST(SimulatedDiskTest, APublishedFileSurvives) {
  const auto publish = [](Mount& files) {
    EXPECT_TRUE(files.PublishWholeFile(kFileOnDisk, TwoSectorsOf('a')).ok());
  };
  EXPECT_THAT(OutcomesOf(publish), UnorderedElementsAre("aa"));
}

TEST(SimulatedDiskTest, AnyOfTheUnsyncedSectorsMaySurvive) {
  const auto overwrite = [](Mount& files) {
    EXPECT_TRUE(files.PublishWholeFile(kFileOnDisk, TwoSectorsOf('a')).ok());
    const std::string bytes = TwoSectorsOf('b');
    EXPECT_TRUE((*files.Overwrite(kFileOnDisk))->WriteAt(0, bytes.data(), bytes.size()).ok());
  };
  EXPECT_THAT(OutcomesOf(overwrite), UnorderedElementsAre("aa", "ab", "ba", "bb"));
}

TEST(SimulatedDiskTest, SyncingAFileDoesNotStoreItsName) {
  const auto create = [](Mount& files) {
    const std::string bytes = TwoSectorsOf('a');
    const std::unique_ptr<OpenFile> file = *files.Create(kFileOnDisk);
    EXPECT_TRUE(file->WriteAt(0, bytes.data(), bytes.size()).ok());
    EXPECT_TRUE(file->Sync().ok());
  };
  EXPECT_THAT(OutcomesOf(create), UnorderedElementsAre("aa", "missing"));
}

TEST(SimulatedDiskTest, AnUnsyncedRenameMayBeUndone) {
  const auto replace = [](Mount& files) {
    EXPECT_TRUE(files.PublishWholeFile(kFileOnDisk, TwoSectorsOf('a')).ok());
    EXPECT_TRUE(files.PublishWholeFile("/data/next", TwoSectorsOf('b')).ok());
    EXPECT_TRUE(files.Rename("/data/next", kFileOnDisk).ok());
  };
  EXPECT_THAT(OutcomesOf(replace), UnorderedElementsAre("aa", "bb"));
}

TEST(SimulatedDiskTest, AProcessThatHasCrashedChangesNothing) {
  const auto crash = [](Mount& files) {
    EXPECT_TRUE(files.PublishWholeFile(kFileOnDisk, TwoSectorsOf('a')).ok());
    // After it has created, written and synced the new file.
    files.CrashAfter(4, [&] { files.CutOff(); });
    EXPECT_FALSE(files.PublishWholeFile(kFileOnDisk, TwoSectorsOf('b')).ok());
  };
  EXPECT_THAT(OutcomesOf(crash), UnorderedElementsAre("aa"));
}

}  // namespace
}  // namespace paramd::server::simulation
