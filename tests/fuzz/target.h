#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

// Entry points for hostile input. libFuzzer drives them for minutes, and fuzz_test.cc for a moment.
namespace paramd::fuzz {

struct Target {
  // Inputs are serialised messages of this type.
  const google::protobuf::Message* type;
  // Inputs that `run` accepts.
  std::function<std::vector<std::string>()> seeds;
  // Returns the refusal, if any. It aborts if the code under test breaks a promise.
  std::function<absl::Status(std::string_view)> run;
};

template <class Input>
Target MakeTarget(std::vector<Input> (*seeds)(), absl::Status (*run)(const Input&)) {
  const auto serialise = [seeds] {
    std::vector<std::string> all;
    for (const Input& seed : seeds()) all.push_back(seed.SerializeAsString());
    return all;
  };
  return {&Input::default_instance(), serialise, [run](std::string_view bytes) {
            Input input;
            if (input.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
              return run(input);
            return absl::InvalidArgumentError("not an input");
          }};
}

Target ChunkTarget();
Target ConfigTarget();
Target CheckpointTarget();
Target LogTarget();

inline const std::map<std::string, Target (*)()> kTargets = {{"chunk", ChunkTarget},
                                                             {"config", ConfigTarget},
                                                             {"checkpoint", CheckpointTarget},
                                                             {"log", LogTarget}};

inline void Require(bool holds, const std::string& promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise.c_str());
  std::abort();
}

}  // namespace paramd::fuzz
