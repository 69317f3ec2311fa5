#pragma once

#include <array>
#include <functional>
#include <string>

#include "tests/simulation/world.h"

namespace paramd::server::simulation {

// The threads of one simulated process. Its work runs in the world's queue, each piece after a
// delay of its own, so any piece may overtake another. It must outlive the world's events. Not
// thread-safe.
class VirtualExecutor final : public Executor {
 public:
  // How long work waits for a thread of one lane.
  struct Pace {
    absl::Duration longest_wait = absl::Microseconds(100);
    int stalls_one_in = 0;
    absl::Duration longest_stall;
  };
  using Paces = std::array<Pace, static_cast<size_t>(Lane::kBulk) + 1>;

  VirtualExecutor(World& world, std::string name, const Paces& paces)
      : world_(world), name_(std::move(name)), paces_(paces) {}

  absl::Time Now() const override { return world_.now(); }
  void Post(Lane lane, Work work) override;
  Timer PostAt(absl::Time time, Work work) override;
  void Cancel(Timer timer) override { world_.Cancel(timer); }

  // As SIGSTOP does.
  void FreezeFor(absl::Duration duration) { thaws_at_ = world_.now() + duration; }
  void SetAfterWork(std::function<void()> hook) { after_work_ = std::move(hook); }
  const std::string& name() const { return name_; }

 private:
  World& world_;
  const std::string name_;
  const Paces paces_;
  absl::Time thaws_at_ = absl::InfinitePast();
  std::function<void()> after_work_;
};

}  // namespace paramd::server::simulation
