#include "common/form/config_reader.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd {
namespace {

bool IsNull(const ConfigValue& value) {
  return value.kind_case() == ConfigValue::kNullValue ||
         value.kind_case() == ConfigValue::KIND_NOT_SET;
}

}  // namespace

std::string FoldSpelling(std::string_view name) {
  std::string folded;
  for (const char letter : name) {
    if (letter != '_' && letter != '-' && letter != ' ') folded += absl::ascii_tolower(letter);
  }
  return folded;
}

std::string DescribeValue(const ConfigValue& value) {
  switch (value.kind_case()) {
    case ConfigValue::kNumberValue:
      return FormatNumber(value.number_value());
    case ConfigValue::kStringValue:
      return Quote(value.string_value());
    case ConfigValue::kBoolValue:
      return value.bool_value() ? "true" : "false";
    case ConfigValue::kStructValue:
      return "a map";
    case ConfigValue::kListValue:
      return absl::StrCat("a list of ", value.list_value().values_size());
    default:
      return "null";
  }
}

std::optional<double> AsNumber(const ConfigValue& value) {
  if (value.kind_case() == ConfigValue::kNumberValue) return value.number_value();
  double number = 0;
  if (absl::SimpleAtod(value.string_value(), &number)) return number;
  return std::nullopt;
}

std::optional<int64_t> AsInteger(const ConfigValue& value) {
  int64_t integer = 0;
  if (absl::SimpleAtoi(value.string_value(), &integer)) return integer;
  const std::optional<double> number = AsNumber(value);
  if (!number || std::trunc(*number) != *number || !(std::abs(*number) < 0x1p63)) {
    return std::nullopt;
  }
  return static_cast<int64_t>(*number);
}

std::optional<bool> AsFlag(const ConfigValue& value) {
  if (value.kind_case() == ConfigValue::kBoolValue) return value.bool_value();
  if (const int64_t number = AsInteger(value).value_or(-1); number == 0 || number == 1)
    return number == 1;
  const std::string word = FoldSpelling(value.string_value());
  if (word == "true" || word == "false") return word == "true";
  return std::nullopt;
}

ConfigReader::ConfigReader(const ConfigMap& map, std::string path) : path_(std::move(path)) {
  for (const auto& [key, value] : map.fields()) Supply(key, key, value);
  // A map has no order of its own, and errors should not vary from run to run.
  std::sort(entries_.begin(), entries_.end(),
            [](const Entry& a, const Entry& b) { return a.written_key < b.written_key; });
}

ConfigValue& ConfigReader::Record(std::string_view key) {
  return (*canonical_.mutable_fields())[std::string(key)];
}

void ConfigReader::Alias(std::string_view alias, std::string_view key) {
  const std::string folded = FoldSpelling(alias);
  for (Entry& entry : entries_) {
    if (entry.folded_key == folded) entry.folded_key = FoldSpelling(key);
  }
}

void ConfigReader::Supply(std::string_view key, std::string_view written_as, ConfigValue value) {
  if (IsNull(value)) return;
  entries_.push_back({std::string(written_as), FoldSpelling(key), std::move(value)});
}

bool ConfigReader::Has(std::string_view key) const {
  const std::string folded = FoldSpelling(key);
  return std::any_of(entries_.begin(), entries_.end(),
                     [&](const Entry& entry) { return entry.folded_key == folded; });
}

const ConfigValue* ConfigReader::FindUnlisted(std::string_view key) {
  const std::string folded = FoldSpelling(key);
  const Entry* found = nullptr;
  for (Entry& entry : entries_) {
    if (entry.folded_key != folded) continue;
    if (found != nullptr) {
      Fail(absl::StrCat(Quote(found->written_key), " and ", Quote(entry.written_key), " both set ",
                        Quote(key)));
    }
    entry.read = true;
    found = &entry;
  }
  return found == nullptr ? nullptr : &found->value;
}

const ConfigValue* ConfigReader::Find(std::string_view key) {
  known_keys_.emplace_back(key);
  return FindUnlisted(key);
}

const ConfigValue* ConfigReader::FindOrMiss(std::string_view key, bool required) {
  const ConfigValue* value = Find(key);
  if (value == nullptr && required && fault_.ok()) {
    Fail(absl::StrCat(Quote(key), " is required"));
    fault_is_missing_key_ = true;
  }
  return value;
}

const ConfigMap* ConfigReader::FindMap(std::string_view key) {
  const ConfigValue* value = Find(key);
  if (value == nullptr) return nullptr;
  if (value->has_struct_value()) return &value->struct_value();
  Reject(key, "a map of keys to values", *value);
  return nullptr;
}

const google::protobuf::ListValue* ConfigReader::FindList(std::string_view key, bool required) {
  const ConfigValue* value = FindOrMiss(key, required);
  if (value == nullptr) return nullptr;
  if (value->has_list_value()) return &value->list_value();
  Reject(key, "a list", *value);
  return nullptr;
}

double ConfigReader::Number(std::string_view key, std::optional<double> fallback) {
  double number = fallback.value_or(1);
  if (const ConfigValue* value = FindOrMiss(key, !fallback)) {
    const std::optional<double> given = AsNumber(*value);
    if (!given) Reject(key, "a number", *value);
    number = given.value_or(number);
  }
  Record(key).set_number_value(number);
  return number;
}

int64_t ConfigReader::Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least,
                              int64_t most) {
  int64_t integer = fallback.value_or(least);
  if (const ConfigValue* value = FindOrMiss(key, !fallback)) {
    const std::optional<int64_t> given = AsInteger(*value);
    if (given && *given >= least && *given <= most) {
      integer = *given;
    } else {
      const std::string top = most == kMaxStep ? "2^53" : absl::StrCat(most);
      Reject(key, absl::StrCat("a whole number in [", least, ", ", top, "]"), *value);
    }
  }
  Record(key).set_number_value(static_cast<double>(integer));
  return integer;
}

bool ConfigReader::Flag(std::string_view key, bool fallback) {
  bool flag = fallback;
  if (const ConfigValue* value = Find(key)) {
    const std::optional<bool> given = AsFlag(*value);
    if (!given) Reject(key, "true or false", *value);
    flag = given.value_or(flag);
  }
  Record(key).set_bool_value(flag);
  return flag;
}

std::string ConfigReader::Text(std::string_view key, std::optional<std::string_view> fallback) {
  std::string text(fallback.value_or(""));
  if (const ConfigValue* value = FindOrMiss(key, !fallback)) {
    if (value->kind_case() != ConfigValue::kStringValue) Reject(key, "text", *value);
    text = value->string_value();
  }
  Record(key).set_string_value(text);
  return text;
}

std::string_view ConfigReader::Choice(std::string_view key,
                                      std::initializer_list<std::string_view> choices) {
  std::string_view chosen = *choices.begin();
  if (const ConfigValue* value = Find(key)) {
    const std::string given = FoldSpelling(value->string_value());
    const auto* match = std::find_if(choices.begin(), choices.end(), [&](std::string_view choice) {
      return FoldSpelling(choice) == given;
    });
    if (match != choices.end()) {
      chosen = *match;
    } else {
      std::string list;
      for (const std::string_view choice : choices) {
        absl::StrAppend(&list, list.empty() ? "one of " : ", ", Quote(choice));
      }
      Reject(key, list, *value);
    }
  }
  Record(key).set_string_value(std::string(chosen));
  return chosen;
}

void ConfigReader::Fail(const std::string& complaint) {
  fault_.Update(Invalid("%s: %s", path_, complaint));
}

void ConfigReader::Reject(std::string_view key, const std::string& expectation,
                          const ConfigValue& value) {
  Fail(absl::StrCat(Quote(key), " must be ", expectation, ", but is ", DescribeValue(value)));
}

absl::Status ConfigReader::Finish() const {
  // A key that is missing was most likely misspelt, and then the unknown key says more.
  if (!fault_.ok() && !fault_is_missing_key_) return fault_;
  for (const Entry& entry : entries_) {
    if (entry.read) continue;
    return Invalid("%s: unknown key %s%s", path_, Quote(entry.written_key),
                   Suggest(entry.written_key, known_keys_));
  }
  return fault_;
}

}  // namespace paramd
