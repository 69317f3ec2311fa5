#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "server/placement/map_edit.h"

// The changes of a map that follow from what a node sees: failover, healing, and the steps of a
// move. No safety rests on what it sees being true. A copy that is dropped in vain catches up
// again.
namespace paramd::server {

// A node that has been down for so long has its copies made anew elsewhere.
inline constexpr absl::Duration kReplaceAfter = absl::Minutes(2);

struct Observations {
  // What the leader says, if it runs on this node.
  struct OfLeader {
    int64_t view = 0;
    // As in Leader::Report.
    bool is_settled = false;
    bool has_unlogged_jobs = false;
    // By the ids of copies: why each should go.
    std::map<int64_t, std::string> suspects;
  };

  uint64_t self = 0;
  // By node: whether it answers. One that is not here has yet to be heard from.
  std::map<uint64_t, bool> answers;
  // By their ids.
  std::map<int64_t, v1::CopyStatus> copies;
  // Some copy has been waiting to join for long enough, though others are not ready.
  bool join_is_due = false;
  std::optional<OfLeader> leader;
};

// Only the leader's node changes the map, or one that takes over from it.
void Plan(MapEdit& edit, const Observations& seen);

}  // namespace paramd::server
