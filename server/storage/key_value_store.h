#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace paramd::server {

// An ordered map on disk, which a simulation can replace. It starts empty, and nothing of it
// outlasts the object: checkpoints and logs are what keep a job. Its calls block. Thread-safe.
//
// A call that fails has changed nothing. DATA_LOSS means that the store is damaged for good, and
// any other error that the call may succeed later.
class KeyValueStore {
 public:
  // Keys are in the order of their bytes.
  class View {
   public:
    virtual ~View() = default;
    // Calls take(place, value) for those that are there. The keys must be in order.
    virtual absl::Status Get(std::span<const std::string_view> keys,
                             absl::FunctionRef<void(size_t, std::string_view)> take) const = 0;
    // Calls take(key, value) for the keys from `first` to before `end`, while it returns true.
    virtual absl::Status Scan(
        std::string_view first, std::string_view end,
        absl::FunctionRef<bool(std::string_view, std::string_view)> take) const = 0;
  };

  struct Change {
    std::string_view key;
    // Empty to remove the key.
    std::optional<std::string_view> value = std::nullopt;
  };

  // Makes one that takes about so much memory.
  using Open = std::function<absl::StatusOr<std::unique_ptr<KeyValueStore>>(int64_t memory_bytes)>;

  static constexpr size_t kPrefixBytes = 4;

  virtual ~KeyValueStore() = default;

  virtual const View& present() const = 0;
  // One that later writes do not change. It must not outlive the store.
  virtual std::unique_ptr<View> Freeze() = 0;
  virtual absl::Status Write(std::span<const Change> changes) = 0;
  // Says that the keys which begin with these kPrefixBytes will never be used again.
  virtual void Drop(std::string_view prefix) = 0;
  // What a write would fail with at present, as far as it knows.
  virtual absl::Status fault() const = 0;
};

}  // namespace paramd::server
