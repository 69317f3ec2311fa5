#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/memory.h"

namespace paramd::kernels {

struct Step {
  // Steps applied before this one.
  int64_t index = 0;
  // The schedule's value at `index`.
  double rate = 0;
};

// A run of weights with their state and gradient, in the back end's memory: a block of a tensor,
// or a row of a table. Nothing needs more alignment than its elements do.
struct Segment {
  // The part that starts `offset` weights in.
  Segment Slice(size_t offset, size_t count) const {
    Segment part = *this;
    part.weights += offset;
    part.gradient = gradient + offset;
    part.size = count;
    if (norm_state != nullptr) part.norm_state += offset / norm_size;
    return part;
  }

  // State slot k starts at `weights + (k + 1) * slot_stride`.
  float* weights = nullptr;
  size_t slot_stride = 0;
  Values gradient = {};
  size_t size = 0;
  // Updates that the tensor or row has received, this one included.
  int64_t updates = 1;
  // For Update by a rule with a norm: how many consecutive weights share one.
  size_t norm_size = 0;
  // For Update with NormScope::kRow: one float of state for each row in the segment.
  float* norm_state = nullptr;
  // Multiplies the gradient inside the fused pass: this is how means and norm clips are applied.
  float gradient_scale = 1;
  // For Finish: what Factor gave.
  float factor = 0;
};

// The weights over which a rule takes its norms.
enum class NormScope {
  kNone,
  // A whole tensor, or one row of a table.
  kUnit,
  // One row of a tensor or table. Each row has one float of state.
  kRow,
};

struct SquareSums {
  SquareSums& operator+=(const SquareSums& other) {
    first += other.first;
    second += other.second;
    return *this;
  }

  double first = 0;
  double second = 0;
};

struct Clipping {
  enum Kind { kOff, kValue, kNorm, kGlobalNorm };

  bool needs_norm() const { return kind == kNorm || kind == kGlobalNorm; }
  // What to multiply a gradient of this norm by.
  double Factor(double norm) const { return norm + slack > bound ? bound / (norm + slack) : 1; }

  Kind kind = kOff;
  double bound = 0;
  double slack = 0;
};

struct OptimizerTraits {
  // The rate that a schedule starts from.
  double base_rate = 0;
  // Floats of state for each weight. All start at zero.
  int state_slots = 0;
  // Whether the last state slot holds the average of the weights.
  bool has_average = false;
  NormScope norm_scope = NormScope::kNone;
  // The optimizer clips by value itself. Its caller clips by norm, through gradient_scale.
  Clipping clipping;
};

// An update rule with its hyperparameters, bound to a back end. Immutable, so thread-safe.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  virtual const OptimizerTraits& traits() const = 0;

  // Updates each segment, whose size must be a multiple of its `norm_size` if the rule has a
  // norm. Segments must not overlap. An element's result does not depend on how the weights were
  // cut into segments.
  virtual void Update(const Step& step, std::span<const Segment> segments) const = 0;

  // Update in three parts, for a norm that spans segments or shards: Measure every segment, add
  // up the sums, take one Factor, and Finish every segment with it. Only for rules with a norm.
  virtual std::vector<SquareSums> Measure(const Step& step,
                                          std::span<const Segment> segments) const = 0;
  // `norm_state` is in host memory.
  virtual float Factor(const Step& step, SquareSums sums, size_t norm_size,
                       float* norm_state) const = 0;
  virtual void Finish(const Step& step, std::span<const Segment> segments) const = 0;
};

}  // namespace paramd::kernels
