#pragma once

#include <memory>

#include "common/channel/frame_connection.h"

namespace paramd::client {

struct CloseConnection {
  void operator()(FrameConnection* connection) const;
};

// One that a forked child does not keep open. A data loader's processes would otherwise keep the
// shard from noticing that the worker has cancelled a call, or has died.
using OwnedConnection = std::unique_ptr<FrameConnection, CloseConnection>;

OwnedConnection OwnConnection(UniqueFd fd);
void OwnStripes(FrameConnection& connection, Stripes stripes);

}  // namespace paramd::client
