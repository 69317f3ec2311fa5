// libFuzzer's entry points: fuzzer --target=NAME [--seed-into=FOLDER] [libFuzzer's arguments]

#include <fstream>

#include "google/protobuf/stubs/logging.h"
#include "spdlog/spdlog.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace paramd::fuzz {
namespace {

Target target;

// libFuzzer passes over arguments that start with two dashes.
std::string Flag(const std::string& prefix, char** arguments) {
  for (; *arguments != nullptr; ++arguments) {
    if (std::string_view(*arguments).starts_with(prefix)) return *arguments + prefix.size();
  }
  return "";
}

void MutateBytes(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** arguments) {
  spdlog::set_level(spdlog::level::off);
  google::protobuf::SetLogHandler(nullptr);
  const auto named = kTargets.find(Flag("--target=", *arguments));
  if (named == kTargets.end()) {
    for (const auto& [name, make] : kTargets) std::fprintf(stderr, "--target=%s\n", name.c_str());
    std::exit(2);
  }
  target = named->second();
  if (const std::string folder = Flag("--seed-into=", *arguments); !folder.empty()) {
    for (int number = 0; const std::string& seed : target.seeds()) {
      std::ofstream(folder + "/seed-" + std::to_string(++number)) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target.run({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  char* const bytes = reinterpret_cast<char*>(data);
  const std::string mutant = Mutate(*target.type, {bytes, size}, seed, MutateBytes);
  return mutant.size() <= max_size ? mutant.copy(bytes, max_size) : size;
}

}  // namespace paramd::fuzz
