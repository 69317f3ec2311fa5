#pragma once

#include <cstdint>
#include <string_view>

// The hash that job.proto specifies. It places rows and seeds them, so it can never change.
namespace paramd {

constexpr uint64_t Mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr uint64_t MixText(uint64_t key, std::string_view text) {
  for (const char byte : text) key = Mix(key ^ static_cast<unsigned char>(byte));
  return key;
}

constexpr int ShardOfRow(int64_t id, int shard_count) {
  return static_cast<int>(Mix(static_cast<uint64_t>(id)) % static_cast<uint64_t>(shard_count));
}

}  // namespace paramd
