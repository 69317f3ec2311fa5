#include "server/storage/row_gradients.h"

#include <bit>

#include "absl/hash/hash.h"

namespace paramd::server {

StripeGradients StripeGradients::Of(std::span<const int64_t> ids,
                                    std::span<const uint32_t> positions, float* values,
                                    size_t dim) {
  StripeGradients stripe;
  stripe.rows.reserve(ids.size());
  // Open addressing, with each row's number from 1.
  std::vector<uint32_t> seen(std::bit_ceil(4 * ids.size()));
  const size_t mask = seen.size() - 1;
  for (size_t i = 0; i < ids.size(); ++i) {
    size_t at = absl::Hash<int64_t>()(ids[i]) & mask;
    while (seen[at] != 0 && stripe.rows[seen[at] - 1].id != ids[i]) at = (at + 1) & mask;
    float* const gradient = values + positions[i] * dim;
    if (seen[at] != 0) {
      stripe.repeats.push_back({seen[at] - 1, gradient});
    } else {
      stripe.rows.push_back({ids[i], gradient});
      seen[at] = static_cast<uint32_t>(stripe.rows.size());
    }
  }
  return stripe;
}

}  // namespace paramd::server
