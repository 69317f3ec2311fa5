#pragma once

#include "server/placement/map_edit.h"

// Which nodes the copies go to.
namespace paramd::server {

// Whether copies may be put on the node now.
bool IsUsable(const v1::ClusterNode& node);

// Gives each partition its copies on the nodes that hold data: in as many zones and on as many
// machines as it can, then evenly, and with as few moves as that takes. A copy that has to go is
// marked as leaving.
void PlaceCopies(MapEdit& edit);
// Spreads the primaries, which answer the reads. The leader stays.
void BalancePrimaries(MapEdit& edit);

}  // namespace paramd::server
