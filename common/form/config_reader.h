#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/struct.pb.h"

namespace paramd {

using ConfigMap = google::protobuf::Struct;
using ConfigValue = google::protobuf::Value;

// `name` without case, spaces, dashes and underscores, so that spellings compare equal.
std::string FoldSpelling(std::string_view name);
// A value as an error message shows it.
std::string DescribeValue(const ConfigValue& value);
// Numbers may be written as text, which is what YAML parsers make of 1e-3.
std::optional<double> AsNumber(const ConfigValue& value);
std::optional<int64_t> AsInteger(const ConfigValue& value);
std::optional<bool> AsFlag(const ConfigValue& value);

// Reads one map of a configuration, as people write it: keys match in any spelling, and null
// means absent. Reading a key declares it. After a fault the reader carries on with harmless
// values, and Finish reports the fault, or any key that nobody read. Not thread-safe.
//
//   ConfigReader reader(map, "schedule");
//   const int64_t steps = reader.Integer("decay_steps", std::nullopt, 1, kMaxStep);
//   PARAMD_RETURN_IF_ERROR(reader.Finish());
class ConfigReader {
 public:
  // `path` names the map in errors.
  ConfigReader(const ConfigMap& map, std::string path);

  const std::string& path() const { return path_; }
  // What was read, with defaults filled in and keys in their standard spelling.
  ConfigMap& canonical() { return canonical_; }
  ConfigValue& Record(std::string_view key);

  // Accepts `alias` for `key`. Call it before reading the key.
  void Alias(std::string_view alias, std::string_view key);
  // Adds a value as if the user had written it under `key`, where they wrote `written_as`.
  void Supply(std::string_view key, std::string_view written_as, ConfigValue value);
  bool Has(std::string_view key) const;

  // Null if the key is absent. The caller checks the value and records it.
  const ConfigValue* Find(std::string_view key);
  // The same for a key that is tolerated, but that errors should not suggest.
  const ConfigValue* FindUnlisted(std::string_view key);
  const ConfigMap* FindMap(std::string_view key);
  const google::protobuf::ListValue* FindList(std::string_view key, bool required);

  // An empty `fallback` makes the key required.
  double Number(std::string_view key, std::optional<double> fallback);
  int64_t Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least,
                  int64_t most);
  bool Flag(std::string_view key, bool fallback);
  std::string Text(std::string_view key, std::optional<std::string_view> fallback);
  // The first choice is the default.
  std::string_view Choice(std::string_view key, std::initializer_list<std::string_view> choices);

  void Fail(const std::string& complaint);
  // Fails with "'key' must be <expectation>, but is <value>".
  void Reject(std::string_view key, const std::string& expectation, const ConfigValue& value);
  // Takes over the outcome of reading a nested map.
  void MergeFault(const absl::Status& status) { fault_.Update(status); }

  // The first fault, whatever keys are left unread.
  const absl::Status& fault() const { return fault_; }
  absl::Status Finish() const;

 private:
  struct Entry {
    std::string written_key;
    std::string folded_key;
    ConfigValue value;
    bool read = false;
  };

  const ConfigValue* FindOrMiss(std::string_view key, bool required);

  std::string path_;
  std::vector<Entry> entries_;
  std::vector<std::string> known_keys_;
  ConfigMap canonical_;
  absl::Status fault_;
  bool fault_is_missing_key_ = false;
};

}  // namespace paramd
