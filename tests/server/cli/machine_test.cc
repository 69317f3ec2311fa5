#include "server/cli/machine.h"

#include <unistd.h>

#include <fstream>

#include "gtest/gtest.h"

namespace paramd::cli {
namespace {

class MachineTest : public testing::Test {
 protected:
  ~MachineTest() override { std::filesystem::remove_all(root_); }

  void Put(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  const std::filesystem::path root_ = testing::TempDir() + "root-" + std::to_string(getpid());
};

TEST_F(MachineTest, TheTightestEnclosingCgroupCounts) {
  Put("proc/self/cgroup", "0::/pods/ours\n");
  Put("sys/fs/cgroup/pods/memory.max", "1048576\n");
  Put("sys/fs/cgroup/pods/cpu.max", "max 100000\n");
  Put("sys/fs/cgroup/pods/ours/memory.max", "max\n");
  Put("sys/fs/cgroup/pods/ours/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableMemoryBytes(root_), 1 << 20);
  EXPECT_EQ(UsableCores(root_), 1);
}

TEST_F(MachineTest, ACgroupOfVersion1InAContainer) {
  Put("proc/self/cgroup", "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n");
  Put("sys/fs/cgroup/memory/memory.limit_in_bytes", "2097152\n");
  Put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  Put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(UsableMemoryBytes(root_), 2 << 20);
  EXPECT_EQ(UsableCores(root_), 1);
}

}  // namespace
}  // namespace paramd::cli
