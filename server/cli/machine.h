#pragma once

#include <cstdint>
#include <filesystem>

// How much of the machine this process may use. `root` stands for "/".
namespace paramd::cli {

// The machine's memory, or the least limit of an enclosing cgroup.
int64_t UsableMemoryBytes(const std::filesystem::path& root = "/");
// The cores that it may run on, or fewer if a cgroup rations their time.
int UsableCores(const std::filesystem::path& root = "/");

}  // namespace paramd::cli
