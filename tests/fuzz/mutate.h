#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "google/protobuf/message.h"

namespace paramd::fuzz {

// Changes a few fields of a serialised message of `type`. `mutate_bytes`, if there is one, is a
// further way to change a string.
std::string Mutate(const google::protobuf::Message& type, std::string_view input, uint64_t seed,
                   const std::function<void(std::string&)>& mutate_bytes = nullptr);

}  // namespace paramd::fuzz
