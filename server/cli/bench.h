#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "server/cli/commands.h"

namespace paramd::cli {

struct BenchFlags {
  int workers = 1;
  double seconds = 5;
  // If absent, 16 MiB, or none if there is a table.
  std::optional<int64_t> dense_bytes;
  int tensors = 1;
  int64_t rows = 0;
  int64_t dim = 64;
  int64_t batch = 4096;
  std::string optimizer = "adan";
  std::string wire = "float32";
  bool sync = false;
  bool log = false;
  bool push_only = false;
};

// Trains a job of its own on made-up gradients, prints how fast that went, and deletes the job.
absl::Status RunBench(const ClientFlags& flags, const BenchFlags& load);

}  // namespace paramd::cli
