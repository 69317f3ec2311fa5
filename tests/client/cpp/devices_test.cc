// A real server with --device cuda against one on the CPU.

#include "absl/strings/str_format.h"
#include "paramd/client.h"
#include "tests/kernels/every_backend.h"
#include "tests/support/server_process.h"

namespace paramd::kernels {
namespace {

class DevicesTest : public BackendTest {
 protected:
  static constexpr int64_t kDim = 20;

  // All weights, then all averages.
  std::vector<float> Train(const Client& client, const std::string& config, WireType wire) {
    const std::vector<NewTensor> tensors = {{"matrix", {2003, 101}, Values(0, 2003 * size_t{101})},
                                            {"vector", {70'001}, Values(1, 70'001)},
                                            {"bias", {7}, Values(2, 7)}};
    const Job job = client
                        .OpenJob("j", {.config = config,
                                       .dense = tensors,
                                       .if_exists = IfExists::kReplace,
                                       .push_type = wire})
                        .value();
    std::vector<int64_t> ids(3000);
    for (size_t step = 0; step < 6; ++step) {
      for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>((i * i + step) % 1999);
      Gradient gradient{.sparse = {{"rows", ids, Values(step, ids.size() * kDim)}},
                        .loss_scale = 2};
      for (const NewTensor& tensor : tensors) {
        gradient.dense.push_back({tensor.name, Values(10 * step, tensor.values.size())});
      }
      EXPECT_EQ(job.Push(gradient).status(), absl::OkStatus());
    }

    std::vector<float> all;
    const auto grow = [&](size_t size) {
      all.resize(all.size() + size);
      return std::span(all).last(size);
    };
    for (const bool average : {false, true}) {
      for (const NewTensor& tensor : tensors) {
        EXPECT_TRUE(job.Pull({{tensor.name, grow(tensor.values.size())}}, {average}).ok());
      }
      EXPECT_TRUE(job.Lookup({{"rows", ids, grow(ids.size() * kDim)}}, {average}).ok());
    }
    return all;
  }

 private:
  std::span<const float> Values(size_t from, size_t size) const { return {&values_[from], size}; }

  const std::vector<float> values_ = Random(300'000);
};

TEST_P(DevicesTest, EveryOptimizerGivesTheCpusResult) {
  const ServerProcess cpu_server("cpu");
  const ServerProcess gpu_server("cuda");
  const Client cpu = Client::Connect(cpu_server.address()).value();
  const Client gpu = Client::Connect(gpu_server.address()).value();
  ASSERT_EQ(gpu.DescribeShards().value().front().instruction_set, backend().name());

  struct Variant {
    const char* keys;
    int accumulate;
    WireType wire;
  };
  for (const std::string_view type : backend().OptimizerTypes()) {
    for (const Variant& variant : {Variant{R"("weight_decay": 0.1)", 1, WireType::kFloat32},
                                   Variant{R"("global_clipnorm": 50)", 1, WireType::kBfloat16},
                                   Variant{R"("clipvalue": 0.5)", 1, WireType::kFloat16},
                                   Variant{R"("clipnorm": 50)", 2, WireType::kFloat16}}) {
      const std::string config = absl::StrFormat(
          R"({"optimizer": {"type": "%s", "lr": 0.05, "average": "ema", %s},
              "tables": {"rows": {"dim": %d}}, "mode": {"accumulate": %d}})",
          std::string(type), variant.keys, kDim, variant.accumulate);
      EXPECT_TRUE(Matches(Train(gpu, config, variant.wire), Train(cpu, config, variant.wire)))
          << config;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, DevicesTest, testing::Values(kGpu),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace paramd::kernels
