#pragma once

#include <string>
#include <string_view>

#include "common/form/config_reader.h"
#include "kernels/key_reader.h"

namespace paramd::server {

// "at least 0", "in [0, 1)"
std::string DescribeRange(kernels::Range range);

// Lets an optimizer or a schedule read its keys from a configuration, and checks their ranges.
// Not thread-safe.
class RuleKeys final : public kernels::KeyReader {
 public:
  explicit RuleKeys(ConfigReader& reader) : reader_(reader) {}

  ConfigReader& reader() { return reader_; }

  double Number(std::string_view key, std::optional<double> fallback,
                kernels::Range range) override;
  int64_t Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least) override;
  bool Flag(std::string_view key, bool fallback) override { return reader_.Flag(key, fallback); }
  std::string_view Choice(std::string_view key,
                          std::initializer_list<std::string_view> choices) override {
    return reader_.Choice(key, choices);
  }
  void Require(bool holds, std::string_view complaint) override;

  // Accepts a key of another library if it is absent or has the value that changes nothing.
  void Tolerate(std::string_view key, double neutral_value, std::string_view reason);

 private:
  ConfigReader& reader_;
};

}  // namespace paramd::server
