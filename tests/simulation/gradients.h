#pragma once

#include <bitset>
#include <functional>
#include <span>
#include <string>

#include "tests/simulation/plan.h"
#include "tests/support/model_client.h"

// Weights that say which pushes were applied, and how often.
//
// A job has some vectors of weights, called places: tensors, blocks of a tensor, and rows. Push
// number p has the gradient 1 at element p of some places, and 0 elsewhere. With SGD that element
// stays 0 until the push is applied, and then never changes. A tensor's place ends with a mark,
// which comes with the initial values.
namespace paramd::server::simulation {

inline constexpr char kTable[] = "rows";
inline constexpr int kRows = 4;
// In a job that evicts, push p also writes row p of this table, which then stays for so many steps.
inline constexpr char kEvictingTable[] = "short-lived";
inline constexpr int kMaxIdleSteps = 2;
// It is added while the job runs, has a group of its own name, and takes no pushes.
inline constexpr char kAddedTensor[] = "added";
inline constexpr float kMark = 7;
inline constexpr double kClipNorm = 0.5;

// Three tensors, the first one's second block, the added tensor, and the rows.
inline constexpr int kPlaceCount = 5 + kRows;
using Places = std::bitset<kPlaceCount>;

// Some that a push may have together.
Places DrawPlaces(const JobPlan& job, Random& random);
Values GradientOf(const JobPlan& job, int push, Places places, float value = 1);

v1::JobSpec SpecOf(const JobPlan& job);
Values InitialValuesOf(const JobPlan& job);
v1::TensorSpec AddedTensorOf(const JobPlan& job);
Values AddedValuesOf(const JobPlan& job);
// The table and the ids of those rows that the shard has.
v1::Rows RowsOn(int shard, int shard_count);
// The same of every table of the job.
std::vector<v1::Rows> EveryTableOn(const JobPlan& job, int shard, int shard_count);

// Calls visit(place, an element for each push) for the places in the chunk. Fails if it has a wrong
// mark, or a part of a place.
absl::Status VisitPlaces(const JobPlan& job, const v1::Chunk& chunk,
                         absl::FunctionRef<absl::Status(int, std::span<const float>)> visit);

}  // namespace paramd::server::simulation
