#pragma once

#include <deque>
#include <vector>

#include "client/cpp/data/write.h"

namespace paramd::client {

// The arrays that a write sends. Weights may arrive before it is sure that no retry will send those
// again, so it has copies of any that share memory with its outputs. Immutable.
class WriteInputs {
 public:
  explicit WriteInputs(const WriteSpec& spec);

  const std::vector<DenseIn>& dense() const { return is_copy_ ? dense_ : spec_.dense; }
  const std::vector<RowsIn>& sparse() const { return is_copy_ ? sparse_ : spec_.sparse; }

 private:
  const WriteSpec& spec_;
  bool is_copy_ = false;
  std::vector<DenseIn> dense_;
  std::vector<RowsIn> sparse_;
  std::deque<std::vector<float>> values_;
};

}  // namespace paramd::client
