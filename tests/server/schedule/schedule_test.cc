#include <fstream>

#include "common/base/limits.h"
#include "common/form/config_json.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "server/schedule/rate_history.h"

namespace paramd::server {
namespace {

using Json = nlohmann::json;

ScheduleConfig Read(const std::string& json) {
  return ReadSchedule(ParseConfigJson(json).value(), "schedule").value();
}

TEST(ScheduleTest, GoldenCasesHoldAsWrittenAndInCanonicalForm) {
  const Json cases = Json::parse(std::ifstream("tests/golden/schedules.json")).at("cases");
  ASSERT_FALSE(cases.empty());
  for (const Json& golden : cases) {
    const double base = golden["base_lr"];
    const auto expected = golden["expected_lr"].get<std::vector<double>>();
    const ScheduleConfig written = Read(golden["schedule"].dump());
    for (const ScheduleConfig& config : {written, Read(ConfigToJson(written.canonical))}) {
      const std::vector<double> rates = PreviewRates(config, base, 0, std::ssize(expected),
                                                     golden.value("metrics", std::vector<double>()))
                                            .value();
      for (size_t step = 0; step < expected.size(); ++step) {
        ASSERT_NEAR(rates[step], expected[step], 1e-12 * (base + expected[step]))
            << golden["name"] << " at step " << step;
      }
    }
  }
}

TEST(RateHistoryTest, TheOldestChangesAreForgottenWithAnError) {
  const ScheduleConfig constant = Read("{}");
  RateHistory history(constant, 0);
  const auto last = static_cast<int64_t>(kMaxRateChanges);
  for (int64_t step = 1; step <= last; ++step)
    history.Replace(step, constant, static_cast<double>(step));
  EXPECT_TRUE(absl::IsOutOfRange(history.Excerpt(0, 1).status()));
  EXPECT_EQ(RateHistory::Evaluate(history.Excerpt(1, 3).value(), 1, 3),
            (std::vector<double>{1, 2, 3}));
}

}  // namespace
}  // namespace paramd::server
