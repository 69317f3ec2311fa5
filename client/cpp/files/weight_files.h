#pragma once

#include <deque>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/form/safetensors.h"

// How files of weights are named and found, which docs/exports.md describes.
namespace paramd::client {

inline constexpr char kSafetensorsSuffix[] = ".safetensors";
inline constexpr char kIndexSuffix[] = ".index.json";

// The keys of each exported file's metadata.
// A JSON list of the tensors that take no gradient.
inline constexpr char kBuffersKey[] = "paramd.buffers";
// If safetensors lacks the types of some buffers, a JSON object with each one's type by its name.
// Those are stored as U8, with one more axis for the bytes of an element.
inline constexpr char kDtypesKey[] = "paramd.dtypes";
// The job's "seed", and its "tables" with their "dim" and "init", as a configuration has them.
inline constexpr char kInitialRowsKey[] = "paramd.initial_rows";
// How many files the export has.
inline constexpr char kFileCountKey[] = "paramd.files";
inline constexpr char kStepKey[] = "paramd.step";
// As Exported::cursor, Exported::since and the name of Exported::reset, each if it is not empty.
inline constexpr char kCursorKey[] = "paramd.cursor";
inline constexpr char kSinceKey[] = "paramd.since";
inline constexpr char kResetKey[] = "paramd.reset";
// As ExportOptions::dtype.
inline constexpr char kWeightTypeKey[] = "paramd.weight_type";
// "true", if the weights are averages.
inline constexpr char kAverageKey[] = "paramd.average";

// The one file that `path` stands for: itself, or model.safetensors in that folder.
inline Path MainFileAt(const Path& path) {
  return path.string().ends_with(kSafetensorsSuffix) ? path : path / "model.safetensors";
}

// What takes its place if the weights are in several files.
inline Path IndexOf(const Path& main_file) { return main_file.string() + kIndexSuffix; }

struct WeightFile {
  File file;
  safetensors::Header header;
};

// Empty if the file lacks it.
std::string MetadataOf(const WeightFile& file, const char* key);

// `path` is a file, an index of several, or a folder with either. Fails unless they are one whole
// set of weights.
absl::StatusOr<std::deque<WeightFile>> OpenWeightFiles(const Path& path);

}  // namespace paramd::client
