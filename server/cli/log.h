#pragma once

#include "server/cli/commands.h"

namespace paramd::cli {

// Sends the server's log to stderr, as text or as one JSON object a line.
void SetUpLog(const ServeFlags& flags);

}  // namespace paramd::cli
