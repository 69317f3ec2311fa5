#pragma once

#include <string>

#include "proto/file.h"

// How exported weights are named, which docs/storage.md describes.
namespace paramd::client {

inline constexpr char kSafetensorsSuffix[] = ".safetensors";
inline constexpr char kIndexSuffix[] = ".index.json";
// A JSON list of the tensors that take no gradient, in each file's metadata.
inline constexpr char kBuffersKey[] = "paramd.buffers";

// The one file that `path` stands for: itself, or model.safetensors in that folder.
inline Path MainFileAt(const Path& path) {
  return path.string().ends_with(kSafetensorsSuffix) ? path : path / "model.safetensors";
}

// What takes its place if the weights are in several files.
inline Path IndexOf(const Path& main_file) { return main_file.string() + kIndexSuffix; }

}  // namespace paramd::client
