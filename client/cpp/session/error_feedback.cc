#include "client/cpp/session/error_feedback.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/wire/compression.h"
#include "common/wire/error_detail.h"

namespace paramd::client {
namespace {

size_t HashOf(std::span<const float> values) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

// As a shard would. Compression could hide the value from it, and the residual would keep that.
absl::Status CheckGradient(const DenseIn& gradient, float limit) {
  if (LargestMagnitude(gradient.values) <= limit) return absl::OkStatus();
  const auto bad =
      std::ranges::find_if(gradient.values, [&](float one) { return !(std::abs(one) <= limit); });
  return WithRefusedValue(
      Invalid("the gradient of tensor %s at element %d is %s; it must be finite and at most %g in "
              "magnitude",
              Quote(gradient.name), bad - gradient.values.begin(), FormatNumber(*bad), limit),
      *bad);
}

}  // namespace

void ErrorFeedback::BeginWrite(double loss_scale) {
  pushed_.clear();
  has_result_ = has_failed_ = false;
  // The shards refuse any other.
  const bool is_valid = loss_scale >= kMinPushFactor && loss_scale <= kMaxPushFactor;
  loss_scale_ = is_valid ? static_cast<float>(loss_scale) : 1;
}

absl::StatusOr<const ErrorFeedback::Blocks*> ErrorFeedback::Add(const DenseIn& gradient,
                                                                int64_t block_elements,
                                                                const CompressionOptions& options) {
  const auto limit = static_cast<float>(kMaxMagnitude * loss_scale_);
  PARAMD_RETURN_IF_ERROR(CheckGradient(gradient, limit));
  const auto [entry, is_new] = pushed_.try_emplace(gradient.name);
  if (!is_new) return Invalid("the write names tensor %s twice", Quote(gradient.name));
  auto& [sum, blocks] = entry->second;

  const Tensor& tensor = tensors_[gradient.name];
  sum = tensor.residual;
  sum.resize(gradient.values.size());
  if (tensor.failed == 0 || tensor.failed != HashOf(gradient.values)) {
    const auto add = [decay = options.decay, scale = loss_scale_](float residual, float value) {
      return decay * residual + value / scale;
    };
    std::ranges::transform(sum, gradient.values, sum.begin(), add);
  }
  // The loss scale is also that of the push's rows. Rounding must not pass the limit.
  const auto scaled = [scale = loss_scale_, most = limit / 2](float value) {
    return std::min(std::max(value * scale, -most), most);
  };
  std::vector<float> block;
  for (auto first = sum.begin(); first != sum.end(); first += std::ssize(block)) {
    block.resize(std::min<int64_t>(block_elements, sum.end() - first));
    std::transform(first, first + std::ssize(block), block.begin(), scaled);
    blocks.push_back(Compress(block, options.push));
  }
  return &blocks;
}

void ErrorFeedback::KeepSums() {
  for (auto& [name, pushed] : pushed_) {
    if (!pushed.sum.empty()) tensors_[name].residual = std::exchange(pushed.sum, {});
  }
}

void ErrorFeedback::NoteResult(const v1::WriteResult& result) {
  if (std::exchange(has_result_, true)) return;
  // It comes from weights that the job has gone back from.
  if (result.late() && result.steps_lost() + result.pushes_lost() > 0) return;
  KeepSums();
  std::vector<float> sent;
  for (const auto& [name, pushed] : pushed_) {
    Tensor& tensor = tensors_[name];
    // If the caller was told only of a failure, it may yet retry a push that came late.
    if (!result.late() || !has_failed_) tensor.failed = 0;
    if (result.late()) continue;
    auto first = tensor.residual.begin();
    for (const std::string& block : pushed.blocks) {
      Decompress(block, sent).IgnoreError();
      first = std::transform(
          sent.begin(), sent.end(), first, first,
          [scale = loss_scale_](float value, float sum) { return sum - value / scale; });
    }
  }
}

bool ErrorFeedback::NoteFailure(std::span<const DenseIn> gradients) {
  if (pushed_.empty() || has_result_) return false;
  has_failed_ = true;
  KeepSums();
  for (const DenseIn& gradient : gradients)
    tensors_[gradient.name].failed = HashOf(gradient.values);
  return true;
}

std::span<const float> ErrorFeedback::Residual(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? std::span<const float>() : found->second.residual;
}

void ErrorFeedback::SetResidual(const std::string& name, std::span<const float> values) {
  tensors_[name] = {{values.begin(), values.end()}};
}

}  // namespace paramd::client
