#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/data/change_call.h"
#include "paramd/changes.h"

namespace paramd::client {

// How far a reader of changes is, in the shards' cursors.
struct ChangeCursor {
  static ChangeCursor Parse(const std::string& text);
  std::string ToText() const;

  // Opens the changes that follow, without retrying. `request` lacks its `since`.
  absl::StatusOr<std::unique_ptr<ChangeCall>> Open(const std::shared_ptr<const Cluster>& cluster,
                                                   v1::OpenChangesRequest request) const;

  // The reader has all changes up to here.
  std::string whole;
  // If set, it also has some of those up to here.
  std::string partial = {};
};

Reset ResetOf(const v1::OpenChangesResponse& opened);

struct ResetWords {
  // As NameOf gives it.
  const char* name;
  // For a message.
  const char* cause;
};
ResetWords WordsOf(Reset reset);

}  // namespace paramd::client
