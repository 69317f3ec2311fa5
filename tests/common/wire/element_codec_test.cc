#include "common/wire/element_codec.h"

#include <cstddef>
#include <vector>

#include "gtest/gtest.h"

namespace paramd {
namespace {

TEST(ElementCodecTest, EveryPositionOfALongArrayIsConvertedAndChecked) {
  for (const ElementType type :
       {ElementType::kFloat32, ElementType::kBfloat16, ElementType::kFloat16}) {
    for (const size_t size : {1, 639, 640, 641, 1500}) {
      for (size_t outlier = 0; outlier < size; ++outlier) {
        std::vector<float> sent(size);
        for (size_t i = 0; i < size; ++i) sent[i] = static_cast<float>(i % 251);
        sent[outlier] = -1024;
        std::vector<char> wire(size * ElementBytes(type));
        EncodeElements(sent, type, wire.data());
        std::vector<float> received(size);
        ASSERT_EQ(DecodeElements(wire.data(), type, received, 1), 1024) << outlier;
        ASSERT_EQ(received, sent) << outlier;
      }
    }
  }
}

}  // namespace
}  // namespace paramd
