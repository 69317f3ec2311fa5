#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/base/executor.h"
#include "server/base/task.h"

namespace paramd::server {

// One small value that all nodes share, and that changes only by compare-and-swap. Each call ends
// within seconds, and may end in any lane. Thread-safe.
class MapStore {
 public:
  struct Entry {
    std::string value;
    // Empty if the store has no entry. An entry may have an empty value.
    std::string revision;
  };

  virtual ~MapStore() = default;

  // For errors.
  virtual std::string Describe() const = 0;
  // It sees every change that had ended before it began.
  virtual Task<absl::StatusOr<Entry>> Read(Executor& executor) = 0;
  // False if the value is no longer that of `revision`. After an error it may yet take effect.
  virtual Task<absl::StatusOr<bool>> Replace(const std::string& revision, const std::string& value,
                                             Executor& executor) = 0;
};

}  // namespace paramd::server
