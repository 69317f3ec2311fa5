#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "benchmark/benchmark.h"

namespace paramd {

inline double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Runs two pieces of work in turn, so that both meet the same noise. Reports their median times,
// and as "speed" the median of peer time * `work_ratio` / our time.
inline void Duel(benchmark::State& state, const std::function<void()>& ours,
                 const std::function<void()>& peer, double work_ratio = 1) {
  const auto milliseconds = [](const std::function<void()>& work) {
    const auto began = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began)
        .count();
  };
  ours();
  peer();
  std::vector<double> our_times;
  std::vector<double> peer_times;
  std::vector<double> speeds;
  while (state.KeepRunning()) {
    our_times.push_back(milliseconds(ours));
    peer_times.push_back(milliseconds(peer));
    speeds.push_back(peer_times.back() * work_ratio / our_times.back());
    state.SetIterationTime(our_times.back() / 1000);
  }
  state.counters["ours_ms"] = Median(our_times);
  state.counters["peer_ms"] = Median(peer_times);
  state.counters["speed"] = Median(speeds);
}

template <class Body>
void RegisterDuel(const std::string& name, Body body) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns it.
  benchmark::RegisterBenchmark(name.c_str(), body)
      ->UseManualTime()
      ->Iterations(41)
      ->Unit(benchmark::kMillisecond);
}

}  // namespace paramd
