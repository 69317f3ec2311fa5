#pragma once

#include <vector>

#include "server/records/records.h"

// Which parts of a job's logs lead from a stored state to the present.
namespace paramd::server {

struct EpochLog {
  peer::LogRange range;
  // How many shards wrote it.
  int shard_count = 0;
};

// One for each epoch since the state's, in order. The last goes on to the end of its epoch. Empty
// if the job went back to before the state, and so did not come from it.
std::vector<EpochLog> Lineage(const store::JobFile& file, const store::JobState& state);

// Notes that the epoch `number` begins with `state`.
void AddEpoch(int64_t number, const store::JobState& state, store::JobFile& file);

// The newest of these checkpoints that the job's present state follows from and that is not known
// to be damaged. Null if there is none.
const store::Manifest* NewestOfPast(const std::vector<store::Manifest>& manifests,
                                    const store::JobFile& file);

}  // namespace paramd::server
