#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/form/config_reader.h"
#include "kernels/backend.h"

namespace paramd::server {

// A validated optimizer.
struct OptimizerConfig {
  ConfigMap canonical;
  // Empty if only a base rate was given. Then there are no optimizers either.
  std::string type;
  double base_rate = 0;
  std::shared_ptr<const kernels::Optimizer> optimizer;
  // For the names that match `decay_exclusions`.
  std::shared_ptr<const kernels::Optimizer> optimizer_without_decay;
  std::vector<std::string> decay_exclusions;
};

// Keys that `map` lacks are taken from `base`, which must be canonical, unless `map` names a type
// other than `base`'s.
absl::StatusOr<OptimizerConfig> ReadOptimizer(const ConfigMap& map, const ConfigMap& base,
                                              const std::string& path,
                                              const kernels::Backend& backend);

}  // namespace paramd::server
