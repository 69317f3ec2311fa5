// Faults that only one history in thousands meets, and that so need tests of their own.

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/checkpoint/data_folder.h"
#include "server/log/log_frames.h"
#include "tests/simulation/disk.h"

namespace paramd::server::simulation {
namespace {

TEST(PowerCutTest, ACheckpointThatAFailingDiskHasRemovedIsWholeOrGone) {
  const std::string id = "20270115T080000Z-00000000";
  peer::Tidy tidy;
  tidy.add_checkpoints(id);
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    World world(seed, /*traces=*/false);
    Disk disk(world, {});
    Mount files(disk);
    const std::unique_ptr<DataFolder> data = DataFolder::Open(files, Disk::kFolder, 0).value();
    const Path folder = data->CheckpointFolder("j", id);
    ASSERT_TRUE(data->Make(folder).ok());
    for (const char* name : {"a", "b"}) ASSERT_TRUE(files.PublishWholeFile(folder / name, "").ok());

    disk.FailFor(absl::Hours(1), /*one_in=*/3);
    data->Discard("j", id).IgnoreError();
    data->Tidy("j", /*job_id=*/0, tidy, /*shard_count=*/1).IgnoreError();
    files.CutOff();
    disk.LosePower();
    ASSERT_THAT(Mount(disk).ListFolder(folder).value(), testing::SizeIs(testing::AnyOf(0, 2)))
        << "with seed " << seed;
  }
}

TEST(PowerCutTest, ASegmentWhoseHeaderWasLostIsEmptyAndNotCorrupt) {
  World world(/*seed=*/0, /*traces=*/false);
  Disk disk(world, {});
  Mount files(disk);
  const Segment segment{Path(Disk::kFolder) / "log"};
  ASSERT_TRUE(files.PublishWholeFile(segment.path, std::string(kDiskBlockBytes, '\0')).ok());
  FrameReader reader = FrameReader::Open(files, segment).value();
  FrameReader::Frame frame;
  EXPECT_FALSE(reader.Next(/*checks_chunks=*/true, frame).value());
  EXPECT_FALSE(reader.found_corruption());
}

}  // namespace
}  // namespace paramd::server::simulation
