#include "common/base/encoding.h"
#include "common/base/size.h"
#include "gtest/gtest.h"

namespace paramd {
namespace {

TEST(ParseBytesTest, UnitsAsPeopleAndKubernetesWriteThem) {
  for (const char* text : {"1.5KiB", "1.5 kib", "1.5Ki", "1536", "1536B", "1.536kB", " 1.536K "}) {
    EXPECT_EQ(ParseBytes(text), 1536) << text;
  }
  EXPECT_EQ(ParseBytes("0"), 0);
  for (const char* text : {"", "GiB", "0.5", "-1G", "nan", "1e30", "8 gigs", "8iB", "8bb"}) {
    EXPECT_EQ(ParseBytes(text), std::nullopt) << text;
  }
}

TEST(DecodeTextTest, EveryByteOrderMarkGivesTheSameText) {
  using std::string_view_literals::operator""sv;
  for (const std::string_view bytes : {"é😀"sv, "\xEF\xBB\xBFé😀"sv, "\xFF\xFE\xE9\0\x3D\xD8\0\xDE"sv,
                                       "\xFE\xFF\0\xE9\xD8\x3D\xDE\0"sv}) {
    EXPECT_EQ(DecodeText(bytes), "é😀");
  }
  EXPECT_EQ(DecodeText("\xFF\xFE"), "");
  // Half of a unit, and half of a pair.
  EXPECT_EQ(DecodeText("\xFF\xFE\xE9"), std::nullopt);
  EXPECT_EQ(DecodeText("\xFF\xFE\x3D\xD8"), std::nullopt);
}

TEST(IsUtf8Test, RefusesWhatProtocolBuffersWould) {
  for (const char* text : {"", "plain", "é😀"}) EXPECT_TRUE(IsUtf8(text)) << text;
  for (const char* text : {"\xE9", "\xC3", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_FALSE(IsUtf8(text)) << text;
  }
}

}  // namespace
}  // namespace paramd
