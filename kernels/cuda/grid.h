#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/memory.h"
#include "kernels/rules/rule_support.h"

// How work is laid over a GPU's threads. It all compiles for the host too, where tests run it.
//
// A launch works through a list of tasks. A task is cut into parts, and one team of threads takes
// each part. A team is a warp for short tasks, such as rows, and a whole block for long ones.
namespace paramd::kernels::cuda {

inline constexpr uint32_t kWarpThreads = 32;
inline constexpr uint32_t kBlockThreads = 256;
// A thread moves 16 bytes at a time.
inline constexpr uint32_t kPackFloats = 4;
// The longest run that is left to a warp.
inline constexpr uint32_t kMaxWarpFloats = 1024;
// One part of a task that is cut by position.
inline constexpr uint32_t kTileFloats = 4096;
// Every task of a launch gets as many teams as the one with the most parts, so this bounds waste.
inline constexpr uint32_t kMaxParts = 16;
inline constexpr uint32_t kMaxTaskFloats = kMaxParts * kTileFloats;

// Each kernel in passes.h says what it makes of these. All pointers are the device's.
struct alignas(16) Task {
  float* target = nullptr;
  const void* source = nullptr;
  const void* constants = nullptr;
  void* side = nullptr;
  size_t slot_stride = 0;
  uint32_t size = 0;
  uint32_t count = 0;
  float gradient_scale = 1;
  float factor = 0;
  uint32_t parts = 1;
  Format format = Format::kFloat32;
};

struct Grid {
  // A thread's place.
  struct Seat {
    // May be past the last, in the last block.
    uint32_t task;
    uint32_t part;
    uint32_t lane;
  };

  uint32_t Blocks(uint32_t team_threads) const {
    const uint32_t teams_per_block = kBlockThreads / team_threads;
    return (task_count * parts + teams_per_block - 1) / teams_per_block;
  }

  PARAMD_RULE_FN Seat SeatOf(uint32_t team_threads, uint32_t block, uint32_t thread) const {
    const uint32_t team = block * (kBlockThreads / team_threads) + thread / team_threads;
    return {team / parts, team % parts, thread % team_threads};
  }

  const Task* tasks = nullptr;
  uint32_t task_count = 0;
  // The most that any of the tasks has.
  uint32_t parts = 1;
};

constexpr uint32_t TilesIn(size_t floats) {
  return static_cast<uint32_t>((floats + kTileFloats - 1) / kTileFloats);
}

}  // namespace paramd::kernels::cuda
