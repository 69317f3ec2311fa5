#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "client/cpp/session/session.h"
#include "common/wire/scattered_bytes.h"

namespace paramd::client {

// One read of trained tensors by a worker with compression. It says which blocks the worker has,
// and adds their changes. Not thread-safe.
class CompressedPull {
 public:
  // With `is_exact` it says that the worker has none.
  CompressedPull(Session& session, bool is_exact) : session_(&session), is_exact_(is_exact) {}

  // In the order of the selection's names.
  void AddTensor(const std::string& name, int index, const BlockMap& blocks);
  bool Has(const std::string& name) const { return places_.contains(name); }

  // Blocks that an earlier try has brought are not asked for again.
  v1::CompressedPull Request(int shard) const;
  int64_t elements_taken() const { return elements_taken_; }
  // `array` is the caller's for the whole tensor. Returns how many elements the piece has filled.
  absl::StatusOr<int64_t> Take(const v1::Tensor& piece, ScatteredBytes data,
                               std::span<float> array);

 private:
  struct Block {
    std::shared_ptr<const HeldWeights::Block> held;
    bool is_taken = false;
  };

  struct Tensor {
    int index;
    BlockMap map;
    std::vector<Block> blocks = {};
  };

  Session* session_;
  bool is_exact_;
  std::vector<Tensor> tensors_;
  absl::flat_hash_map<std::string, size_t> places_;
  int64_t elements_taken_ = 0;
};

}  // namespace paramd::client
