#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/form/job_layout.h"
#include "paramd/types.h"

namespace paramd::client {

// The bytes of a DenseIn or NewTensor, whether it has `values` or `typed`.
template <class Array>
std::span<const std::byte> BytesIn(const Array& array) {
  return array.typed.dtype.empty() ? std::as_bytes(array.values) : array.typed.bytes;
}

// A call's dense arrays as the rest of the client takes them: every buffer as the 32-bit words that
// shards store. It borrows the arrays, and copies only what it must convert or pad. Not
// thread-safe.
class BufferWords {
 public:
  static absl::StatusOr<BufferWords> Of(const JobLayout& layout, const std::vector<DenseIn>& in,
                                        const std::vector<DenseOut>& out, bool is_gradient = false);
  BufferWords(BufferWords&&) = default;

  const std::vector<DenseIn>& in() const { return own_in_ ? *own_in_ : in_; }
  const std::vector<DenseOut>& out() const { return own_out_ ? *own_out_ : out_; }
  // The buffers among `in`.
  const TensorSpecs& written() const { return written_; }
  // Call it once `out` is filled, to fill the caller's arrays.
  absl::Status Deliver() const;

 private:
  struct Delivery {
    const Dtype* stored_type;
    std::span<const std::byte> stored;
    const Dtype* wanted_type;
    std::span<std::byte> wanted;
  };

  BufferWords(const std::vector<DenseIn>& in, const std::vector<DenseOut>& out)
      : in_(in), out_(out) {}

  absl::Status ToWords(const v1::TensorSpec& spec, DenseIn& array);
  absl::Status ToWords(const v1::TensorSpec& spec, DenseOut& array);
  template <class Array>
  absl::Status ToWords(const JobLayout& layout, const std::vector<Array>& arrays,
                       std::optional<std::vector<Array>>& own);

  const std::vector<DenseIn>& in_;
  const std::vector<DenseOut>& out_;
  bool is_gradient_ = false;
  // Only if the call has a buffer or a typed array.
  std::optional<std::vector<DenseIn>> own_in_;
  std::optional<std::vector<DenseOut>> own_out_;
  TensorSpecs written_;
  std::vector<std::vector<float>> words_;
  std::vector<Delivery> deliveries_;
};

}  // namespace paramd::client
