#pragma once

#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "server/cli/commands.h"
#include "server/following/trainers.h"

namespace paramd::cli {

// What --follow and its flags ask for.
struct Following {
  // Null without --follow.
  std::unique_ptr<server::Trainers> trainers;
  std::set<std::string> jobs;
};

absl::StatusOr<Following> ReadFollowing(const ServeFlags& flags);

}  // namespace paramd::cli
