#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

// How much of the machine this process may use. `root` stands for "/".
namespace paramd::cli {

// The machine's memory, or the least limit of an enclosing cgroup.
int64_t UsableMemoryBytes(const std::filesystem::path& root = "/");
// The cores that it may run on, or fewer if a cgroup rations their time.
int UsableCores(const std::filesystem::path& root = "/");

// Reads "1048576", "1.5GiB", "8Gi" (powers of 1024) or "8GB", "8G" (powers of 1000). Above 0.
std::optional<int64_t> ParseBytes(const std::string& text);

}  // namespace paramd::cli
