#include "client/cpp/data/residuals.h"

#include <algorithm>
#include <cmath>

#include "client/cpp/data/routing.h"
#include "client/cpp/data/write.h"
#include "common/wire/compression.h"

namespace paramd::client {
namespace {

// Also waits for the turn, and for the outcome of the last push.
template <class Array>
absl::Status CheckResiduals(Session& session, const TurnQueue::Turn& turn,
                            const std::vector<Array>& arrays) {
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  PARAMD_RETURN_IF_ERROR(WasApplied(session).status());
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith(NamesIn(arrays)));
  for (const Array& array : arrays) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor, layout->FindTensor(array.name));
    if (layout->spec().tensors(tensor).buffer())
      return Invalid("%s is a buffer, which has no residual", Quote(array.name));
    PARAMD_RETURN_IF_ERROR(RouteDense(*layout, array).status());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadResiduals(Session& session, const std::vector<DenseOut>& out) {
  const TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(CheckResiduals(session, turn, out));
  for (const DenseOut& array : out) {
    std::ranges::fill(array.values, 0.0F);
    std::ranges::copy(session.writes.feedback.Residual(array.name), array.values.begin());
  }
  return absl::OkStatus();
}

absl::Status LoadResiduals(Session& session, const std::vector<DenseIn>& residuals) {
  if (!session.compression)
    return Forbidden("this worker has no compression, so it would never send a residual");
  const TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(CheckResiduals(session, turn, residuals));
  for (const DenseIn& array : residuals) {
    if (!std::isfinite(LargestMagnitude(array.values)))
      return Invalid("the residual of %s is not finite", Quote(array.name));
  }
  for (const DenseIn& array : residuals)
    session.writes.feedback.SetResidual(array.name, array.values);
  return absl::OkStatus();
}

}  // namespace paramd::client
