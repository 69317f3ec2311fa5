#include "server/cli/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_split.h"

namespace paramd::cli {
namespace {

using std::filesystem::path;

// The folders of this process's cgroup and of those around it, in versions 1 and 2.
std::vector<path> CgroupFolders(const path& root) {
  std::vector<path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    folders.push_back(root / "sys/fs/cgroup" / fields[1]);
    for (const path& part : path(fields[2]).relative_path())
      folders.push_back(folders.back() / part);
  }
  return folders;
}

// A file's first numbers. "max" and -1, which mean no limit, read as 0.
std::pair<double, double> ReadNumbers(const path& file) {
  std::pair<double, double> numbers;
  std::ifstream(file) >> numbers.first >> numbers.second;
  numbers.first = std::max(numbers.first, 0.0);
  return numbers;
}

}  // namespace

int64_t UsableMemoryBytes(const path& root) {
  auto bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const path& folder : CgroupFolders(root)) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      const double limit = ReadNumbers(folder / file).first;
      if (limit > 0) bytes = std::min(bytes, limit);
    }
  }
  return static_cast<int64_t>(bytes);
}

int UsableCores(const path& root) {
  cpu_set_t allowed;
  double cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : static_cast<int>(std::thread::hardware_concurrency());
  for (const path& folder : CgroupFolders(root)) {
    const std::pair version_1(ReadNumbers(folder / "cpu.cfs_quota_us").first,
                              ReadNumbers(folder / "cpu.cfs_period_us").first);
    for (const auto& [quota, period] : {ReadNumbers(folder / "cpu.max"), version_1}) {
      if (quota > 0 && period > 0) cores = std::min(cores, std::ceil(quota / period));
    }
  }
  return std::max(static_cast<int>(cores), 1);
}

}  // namespace paramd::cli
