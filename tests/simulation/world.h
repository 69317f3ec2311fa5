#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "server/base/executor.h"
#include "tests/simulation/random.h"

namespace paramd::server::simulation {

// How often each thing of interest has happened.
using Counts = std::map<std::string_view, int64_t>;

// What all parts of one history share: the virtual clock, the one queue of events, chance, and the
// account of what has happened. Not thread-safe, like all of the simulation.
class World {
 public:
  World(uint64_t seed, bool traces) : random_(seed), traces_(traces) {}

  absl::Time now() const { return now_; }
  Random& random() { return random_; }

  // Events of one time run in the order in which they were added.
  Executor::Timer At(absl::Time time, Executor::Work event);
  void After(absl::Duration delay, Executor::Work event) { At(now_ + delay, std::move(event)); }
  void Cancel(Executor::Timer timer) { events_.erase(timer); }
  // False if there is none.
  bool RunNext();
  // For an event that blocks: the others go on meanwhile.
  void RunOthersFor(absl::Duration duration);
  void SetAfterEvent(std::function<void()> hook) { after_event_ = std::move(hook); }
  int64_t events_run() const { return events_run_; }

  // From then on nothing is slow, lost or repeated.
  void EndFaults() { has_faults_ = false; }
  bool has_faults() const { return has_faults_; }
  // Whether a fault of that rarity strikes now.
  bool Strikes(int one_in) { return has_faults_ && random_.OneIn(one_in); }

  // `what` must be a literal.
  void Count(std::string_view what);
  const Counts& counts() const { return counts_; }
  // Two runs of a seed must add the same values.
  void AddToHash(uint64_t value) { hash_ = Mix(hash_ ^ value); }
  uint64_t hash() const { return hash_; }

  // Notes a broken promise, which ends the history. The first one stays.
  void Require(const absl::Status& kept);
  const absl::Status& verdict() const { return verdict_; }

  bool traces() const { return traces_; }
  template <class... Args>
  void Trace(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    if (traces_) Print(absl::StrFormat(format, args...));
  }
  // Names the process whose work is running, in the trace. Returns the one before.
  std::string_view SetActor(std::string_view name) { return std::exchange(actor_, name); }

 private:
  static constexpr absl::Time kBeginning = absl::FromUnixSeconds(1'800'000'000);

  void Print(const std::string& line) const;

  Random random_;
  const bool traces_;
  absl::Time now_ = kBeginning;
  std::map<Executor::Timer, Executor::Work> events_;
  int64_t events_added_ = 0;
  int64_t events_run_ = 0;
  int blocked_events_ = 0;
  std::function<void()> after_event_;
  bool has_faults_ = true;
  Counts counts_;
  uint64_t hash_ = 0;
  absl::Status verdict_;
  std::string_view actor_;
};

// The error that names a promise of docs/reliability.md, and how it was broken.
template <class... Args>
absl::Status Broken(std::string_view promise, const absl::FormatSpec<Args...>& format,
                    const Args&... args) {
  return absl::InternalError(
      absl::StrFormat("%s: %s", std::string(promise), absl::StrFormat(format, args...)));
}

inline constexpr std::string_view kAllOrNothingOnce = "All or nothing, once";
inline constexpr std::string_view kReadsMakeSense = "Reads make sense";
inline constexpr std::string_view kNothingHangs = "Nothing hangs";
inline constexpr std::string_view kCheckpointIsOneStep = "A checkpoint is one step";
inline constexpr std::string_view kAcknowledgedStays = "What was acknowledged stays";
inline constexpr std::string_view kBoundedMemory = "Bounded memory";
inline constexpr std::string_view kLossesAreTold = "A recovery tells each worker what it has lost";
inline constexpr std::string_view kPositionsRise = "Positions only rise";
inline constexpr std::string_view kNoInternalError = "The server's own invariants hold";

}  // namespace paramd::server::simulation
