#include "server/schedule/rule_keys.h"

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/text.h"

namespace paramd::server {

std::string DescribeRange(kernels::Range range) {
  if (range.high >= kernels::Range::kHuge) {
    return absl::StrCat(range.low_excluded ? "above " : "at least ", FormatNumber(range.low));
  }
  return absl::StrCat("in ", range.low_excluded ? "(" : "[", FormatNumber(range.low), ", ",
                      FormatNumber(range.high), range.high_excluded ? ")" : "]");
}

double RuleKeys::Number(std::string_view key, std::optional<double> fallback,
                        kernels::Range range) {
  const double number = reader_.Number(key, fallback);
  if (range.Contains(number)) return number;
  const bool past_implicit_top = number > range.high && range.high >= kernels::Range::kHuge;
  reader_.Reject(key,
                 past_implicit_top ? "at most " + FormatNumber(range.high) : DescribeRange(range),
                 reader_.Record(key));
  return fallback.value_or(1);
}

int64_t RuleKeys::Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least) {
  return reader_.Integer(key, fallback, least, kMaxStep);
}

void RuleKeys::Require(bool holds, std::string_view complaint) {
  if (!holds) reader_.Fail(std::string(complaint));
}

void RuleKeys::Tolerate(std::string_view key, double neutral_value, std::string_view reason) {
  const ConfigValue* value = reader_.FindUnlisted(key);
  if (value == nullptr || AsNumber(*value) == neutral_value) return;
  if (neutral_value == 0 && AsFlag(*value) == false) return;
  reader_.Fail(absl::StrCat(Quote(key), " is ", DescribeValue(*value), ", but ", AsAbsl(reason)));
}

}  // namespace paramd::server
