#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/status.h"

namespace paramd {

// Small files that are read again and again. Not thread-safe.
class SecretFiles {
 public:
  struct Source {
    // Names the file in errors, such as "the TLS key".
    std::string role;
    // An empty path reads as empty text.
    std::string path;
    // Nothing tells its contents from a name, so a path that names no file may be the secret.
    bool holds_plain_words = false;
  };

  explicit SecretFiles(std::vector<Source> sources = {});

  // Returns whether any differs from what was read before.
  absl::StatusOr<bool> Read();
  const std::string& text(int i) const { return texts_[i]; }
  bool is_given(int i) const { return !sources_[i].path.empty(); }
  // "the TLS key '/etc/tls/key.pem'"
  std::string Describe(int i) const;

 private:
  std::vector<Source> sources_;
  std::vector<std::string> texts_;
};

// A value that is made from files, and made anew when they change. It is always the last good one,
// so files that are half replaced do no harm. Thread-safe.
template <class Value>
class Watched {
 public:
  using Parse = std::function<absl::StatusOr<Value>(const SecretFiles&)>;

  absl::Status Open(std::vector<SecretFiles::Source> sources, Parse parse) {
    {
      const absl::MutexLock lock(&files_mu_);
      files_ = SecretFiles(std::move(sources));
      parse_ = std::move(parse);
    }
    return Refresh();
  }

  // Null before Open. The pointer changes when the value does.
  std::shared_ptr<const Value> get() const {
    const absl::MutexLock lock(&value_mu_);
    return value_;
  }

  // Says what is wrong with the files as they are now.
  absl::Status Refresh() {
    const absl::MutexLock lock(&files_mu_);
    if (!parse_) return absl::OkStatus();
    PARAMD_ASSIGN_OR_RETURN(const bool changed, files_.Read());
    if (!changed) return fault_;
    absl::StatusOr<Value> parsed = parse_(files_);
    fault_ = parsed.status();
    if (!parsed.ok()) return fault_;
    auto made = std::make_shared<const Value>(*std::move(parsed));
    const absl::MutexLock value_lock(&value_mu_);
    value_ = std::move(made);
    return absl::OkStatus();
  }

 private:
  // Apart, so that a slow disk holds up no reader of the value.
  absl::Mutex files_mu_ ABSL_ACQUIRED_BEFORE(value_mu_);
  SecretFiles files_ ABSL_GUARDED_BY(files_mu_);
  Parse parse_ ABSL_GUARDED_BY(files_mu_);
  absl::Status fault_ ABSL_GUARDED_BY(files_mu_);

  mutable absl::Mutex value_mu_;
  std::shared_ptr<const Value> value_ ABSL_GUARDED_BY(value_mu_);
};

}  // namespace paramd
