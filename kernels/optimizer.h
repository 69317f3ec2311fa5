#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace paramd::kernels {

// What one optimizer step has in common across a tensor or table.
struct Step {
  // Steps applied before this one.
  int64_t index = 0;
  // The schedule's value at `index`.
  double rate = 0;
  // Multiplies the gradient inside the fused pass: this is how means and norm clips are applied.
  double gradient_scale = 1;
  // For rules with a norm: how many consecutive weights share one.
  size_t norm_size = 0;
};

// A run of weights with their state and gradient: a block of a tensor, or a row of a table.
// Nothing needs to be aligned.
struct Segment {
  // State slot k starts at `weights + (k + 1) * slot_stride`.
  float* weights = nullptr;
  size_t slot_stride = 0;
  const float* gradient = nullptr;
  size_t size = 0;
  // Updates that the tensor or row has received, this one included.
  int64_t updates = 1;
  // For NormScope::kRow: one float of state for each row in the segment.
  float* norm_state = nullptr;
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
  // The optimizer clips by value itself. Its caller clips by norm, through Step::gradient_scale.
  Clipping clipping;
};

// An update rule with its hyperparameters, bound to a back end. Immutable, so thread-safe.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  virtual const OptimizerTraits& traits() const = 0;

  // Updates each segment, whose size must be a multiple of `step.norm_size` if the rule has a
  // norm. An element's result does not depend on how the weights were cut into segments.
  virtual void Update(const Step& step, std::span<const Segment> segments) const = 0;

  // Update in three parts, for a norm that spans segments or shards: Measure every segment, add
  // up the sums, take one Factor, and Finish every segment with it. Only for rules with a norm.
  virtual SquareSums Measure(const Step& step, const Segment& segment) const = 0;
  virtual float Factor(const Step& step, SquareSums sums, float* norm_state) const = 0;
  virtual void Finish(const Step& step, const Segment& segment, float factor) const = 0;
};

}  // namespace paramd::kernels
