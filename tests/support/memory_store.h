#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "server/storage/key_value_store.h"

namespace paramd::server {

// A KeyValueStore in a map, whose calls fail when it is told so. Not thread-safe.
class MemoryStore final : public KeyValueStore {
 public:
  // Comes before each call, and an error fails that.
  using Check = std::function<absl::Status(bool is_write)>;

  static Open Opener(Check check) {
    return [check = std::move(check)](int64_t /*memory_bytes*/) {
      return std::make_unique<MemoryStore>(check);
    };
  }
  explicit MemoryStore(Check check) : present_(std::move(check)) {}

  const View& present() const override { return present_; }
  std::unique_ptr<View> Freeze() override { return std::make_unique<Map>(present_); }
  absl::Status Write(std::span<const Change> changes) override {
    PARAMD_RETURN_IF_ERROR(present_.check(/*is_write=*/true));
    for (const Change& change : changes) {
      if (change.value) {
        present_.entries[std::string(change.key)] = *change.value;
      } else {
        present_.entries.erase(std::string(change.key));
      }
    }
    return absl::OkStatus();
  }
  void Drop(std::string_view prefix) override {
    std::erase_if(present_.entries,
                  [&](const auto& entry) { return entry.first.starts_with(prefix); });
  }
  absl::Status fault() const override { return absl::OkStatus(); }

 private:
  struct Map final : View {
    explicit Map(Check check) : check(std::move(check)) {}

    absl::Status Get(std::span<const std::string_view> keys,
                     absl::FunctionRef<void(size_t, std::string_view)> take) const override {
      PARAMD_RETURN_IF_ERROR(check(/*is_write=*/false));
      for (size_t i = 0; i < keys.size(); ++i) {
        if (const auto found = entries.find(keys[i]); found != entries.end())
          take(i, found->second);
      }
      return absl::OkStatus();
    }
    absl::Status Scan(
        std::string_view first, std::string_view end,
        absl::FunctionRef<bool(std::string_view, std::string_view)> take) const override {
      PARAMD_RETURN_IF_ERROR(check(/*is_write=*/false));
      auto at = entries.lower_bound(first);
      while (at != entries.end() && at->first < end && take(at->first, at->second)) ++at;
      return absl::OkStatus();
    }

    Check check;
    std::map<std::string, std::string, std::less<>> entries;
  };

  Map present_;
};

}  // namespace paramd::server
