#include "client/cpp/files/weight_files.h"

#include <map>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"

namespace paramd::client {
namespace {

// The usual name, or else the folder's only index, only safetensors file or only file.
absl::StatusOr<Path> ChooseInFolder(const Path& folder) {
  const Path usual = MainFileAt(folder / "");
  if (Exists(usual)) return usual;
  if (Exists(IndexOf(usual))) return IndexOf(usual);
  PARAMD_ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder));
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  for (const std::string& suffix :
       {IndexOf(kSafetensorsSuffix).string(), std::string(kSafetensorsSuffix)}) {
    std::vector<std::string> found = names;
    std::erase_if(found, [&](const auto& name) { return !absl::EndsWithIgnoreCase(name, suffix); });
    if (found.size() == 1) return folder / found.front();
    if (found.empty()) continue;
    return Invalid("%s has %d files that end in %s, such as %s and %s; name one, or their index",
                   QuotePath(folder), found.size(), Quote(suffix), Quote(found[0]),
                   Quote(found[1]));
  }
  if (names.size() == 1) return folder / names.front();
  return Invalid("%s has no file that ends in %s", QuotePath(folder), Quote(kSafetensorsSuffix));
}

absl::StatusOr<WeightFile> OpenWeightFile(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(File file, File::Open(path));
  PARAMD_ASSIGN_OR_RETURN(safetensors::Header header, safetensors::Header::Read(file));
  return WeightFile{std::move(file), std::move(header)};
}

absl::Status OpenIndexed(const Path& index, std::deque<WeightFile>& files) {
  PARAMD_ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(index));
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || !json.contains("weight_map") || !json["weight_map"].is_object()) {
    return Invalid("%s is not a JSON object with a 'weight_map'", QuotePath(index));
  }
  std::map<Path, std::vector<std::string>> keys;
  for (const auto& [key, name] : json["weight_map"].items()) {
    if (!name.is_string()) {
      return Invalid("the 'weight_map' of %s must hold file names", QuotePath(index));
    }
    keys[index.parent_path() / Path(name.get<std::string>()).filename()].push_back(key);
  }
  for (const auto& [path, listed] : keys) {
    PARAMD_ASSIGN_OR_RETURN(WeightFile file, OpenWeightFile(path));
    for (const std::string& key : listed) {
      if (file.header.arrays.contains(key)) continue;
      return Invalid("%s lacks %s, which its index lists", QuotePath(path), Quote(key));
    }
    files.push_back(std::move(file));
  }
  return absl::OkStatus();
}

// By its metadata, or else by a name such as model-00001-of-00003.safetensors.
int FilesInSetOf(const WeightFile& file) {
  int count = 0;
  if (absl::SimpleAtoi(MetadataOf(file, kFileCountKey), &count)) return count;
  const std::string stem = file.file.path().stem();
  const size_t at = stem.rfind("-of-");
  const bool is_numbered = at != std::string::npos && at > 0 && absl::ascii_isdigit(stem[at - 1]);
  return is_numbered && absl::SimpleAtoi(stem.substr(at + 4), &count) ? count : 1;
}

absl::Status CheckWhole(const std::deque<WeightFile>& files) {
  for (const WeightFile& file : files) {
    const std::string path = QuotePath(file.file.path());
    if (const int count = FilesInSetOf(file); count > std::ssize(files)) {
      return Invalid(
          "%s is only one part of weights that are split into %d files; give the index "
          "that lists them all, or its folder",
          path, count);
    }
    if (MetadataOf(file, kStepKey) != MetadataOf(files.front(), kStepKey)) {
      return Invalid("%s and %s are from exports of different steps",
                     QuotePath(files.front().file.path()), path);
    }
    for (const char* key : {kCursorKey, kSinceKey, kWeightTypeKey, kAverageKey}) {
      if (MetadataOf(file, key) == MetadataOf(files.front(), key)) continue;
      return Invalid("%s and %s are from different exports", QuotePath(files.front().file.path()),
                     path);
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string MetadataOf(const WeightFile& file, const char* key) {
  const auto found = file.header.metadata.find(key);
  return found == file.header.metadata.end() ? "" : found->second;
}

absl::StatusOr<std::deque<WeightFile>> OpenWeightFiles(const Path& path) {
  Path chosen = path;
  if (std::error_code unreadable; std::filesystem::is_directory(path, unreadable)) {
    PARAMD_ASSIGN_OR_RETURN(chosen, ChooseInFolder(path));
  } else if (!Exists(path) && Exists(IndexOf(path))) {
    chosen = IndexOf(path);
  }
  std::deque<WeightFile> files;
  if (absl::EndsWithIgnoreCase(chosen.string(), ".json")) {
    PARAMD_RETURN_IF_ERROR(OpenIndexed(chosen, files));
  } else {
    PARAMD_ASSIGN_OR_RETURN(WeightFile file, OpenWeightFile(chosen));
    files.push_back(std::move(file));
  }
  PARAMD_RETURN_IF_ERROR(CheckWhole(files));
  return files;
}

}  // namespace paramd::client
