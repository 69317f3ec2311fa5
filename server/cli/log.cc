#include "server/cli/log.h"

#include <memory>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace paramd::cli {
namespace {

class JsonLogFormatter final : public spdlog::formatter {
 public:
  explicit JsonLogFormatter(int shard) : shard_(shard) {}

  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    const auto level = spdlog::level::to_string_view(entry.level);
    const nlohmann::ordered_json json = {
        {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(entry.time),
                                  absl::UTCTimeZone())},
        {"level", std::string(level.begin(), level.end())},
        {"shard", shard_},
        {"message", std::string(entry.payload.begin(), entry.payload.end())}};
    const std::string line =
        json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
    out.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<JsonLogFormatter>(shard_);
  }

 private:
  const int shard_;
};

}  // namespace

void SetUpLog(const ServeFlags& flags) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("paramd"));
  if (flags.log_format == "json") {
    spdlog::set_formatter(std::make_unique<JsonLogFormatter>(flags.shard));
  } else {
    spdlog::set_pattern(absl::StrCat("%Y-%m-%d %H:%M:%S.%e %^%l%$ ",
                                     flags.cluster.store ? "node " : "shard ", flags.shard,
                                     ": %v"));
  }
  spdlog::set_level(spdlog::level::from_str(flags.log_level));
}

}  // namespace paramd::cli
