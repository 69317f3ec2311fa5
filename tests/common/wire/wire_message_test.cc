#include "common/wire/wire_message.h"

#include <cmath>
#include <cstring>
#include <random>

#include "google/protobuf/util/message_differencer.h"
#include "gtest/gtest.h"
#include "paramd/v1/service.pb.h"

namespace paramd {
namespace {

using google::protobuf::util::MessageDifferencer;

std::string RandomBytes(std::mt19937& random, size_t size) {
  std::string bytes(size, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

v1::WriteRequest RandomRequest(std::mt19937& random) {
  v1::WriteRequest request;
  request.mutable_header()->set_job("job");
  request.mutable_header()->mutable_push()->set_weight(2);
  request.mutable_commit()->add_receipts()->set_seal(random());
  v1::Chunk& chunk = *request.mutable_chunk();
  for (const size_t most : {1, 100, 9000}) {
    v1::Tensor& tensor = *chunk.add_dense();
    tensor.set_name("tensor");
    tensor.add_shape(7);
    tensor.set_offset(-static_cast<int64_t>(random()));
    tensor.set_data(RandomBytes(random, random() % most));
    v1::Rows& rows = *chunk.add_sparse();
    rows.set_ids(RandomBytes(random, 16));
    rows.set_data(RandomBytes(random, random() % most));
  }
  return request;
}

std::vector<std::string_view> CutAtRandom(std::mt19937& random, std::string_view bytes) {
  std::vector<std::string_view> runs;
  while (!bytes.empty()) {
    runs.push_back(bytes.substr(0, random() % (random() % 2 == 0 ? 4 : 900)));
    bytes.remove_prefix(runs.back().size());
  }
  return runs;
}

TEST(WireMessageTest, TheStockParserReadsWhatIsWritten) {
  std::mt19937 random(1);
  for (int turn = 0; turn < 100; ++turn) {
    const v1::WriteRequest expected = RandomRequest(random);
    MessageWriter writer;
    const auto add = [&](int field, auto piece) {
      const std::string data = std::exchange(*piece.mutable_data(), "");
      data.copy(writer.AddPiece(field, piece, data.size()), data.size());
    };
    for (const auto& piece : expected.chunk().dense()) add(v1::Chunk::kDenseFieldNumber, piece);
    for (const auto& piece : expected.chunk().sparse()) add(v1::Chunk::kSparseFieldNumber, piece);
    writer.Enclose(v1::WriteRequest::kChunkFieldNumber);
    v1::WriteRequest rest = expected;
    rest.clear_chunk();
    writer.AddFields(rest);

    const size_t size = writer.size();
    std::string bytes;
    for (const auto& buffer : writer.Release()) bytes.append(buffer.data, buffer.size);
    v1::WriteRequest parsed;
    ASSERT_EQ(bytes.size(), size);
    ASSERT_TRUE(parsed.ParseFromString(bytes));
    ASSERT_TRUE(MessageDifferencer::Equals(parsed, expected));
  }
}

TEST(WireMessageTest, TheReaderAgreesWithTheStockParserOnAnyBytes) {
  std::mt19937 random(2);
  int accepted = 0;
  int in_place = 0;
  for (int turn = 0; turn < 3000; ++turn) {
    // Two messages end to end merge, and the first bytes of a piece are its tags and lengths.
    std::string bytes = RandomRequest(random).SerializeAsString();
    if (turn % 2 == 0) bytes += RandomRequest(random).SerializeAsString();
    if (turn % 3 > 0) bytes[random() % 100] = static_cast<char>(random());
    if (turn % 7 == 0) bytes.resize(random() % bytes.size());
    v1::WriteRequest expected;
    v1::WriteRequest parsed;
    MessageReader reader;
    const bool is_valid = expected.ParseFromString(bytes);
    ASSERT_EQ(reader.Parse(CutAtRandom(random, bytes), nullptr, parsed), is_valid);
    if (!is_valid) continue;
    ++accepted;
    const auto restore = [&](auto& piece) {
      ScatteredBytes data = reader.DataOf(piece);
      std::string whole(data.size(), 0);
      data.CopyTo(whole.data(), whole.size());
      in_place += whole != piece.data() ? 1 : 0;
      piece.set_data(whole);
    };
    if (parsed.has_chunk()) {
      for (v1::Tensor& piece : *parsed.mutable_chunk()->mutable_dense()) restore(piece);
      for (v1::Rows& piece : *parsed.mutable_chunk()->mutable_sparse()) restore(piece);
    }
    ASSERT_EQ(parsed.chunk().SerializeAsString(), expected.chunk().SerializeAsString());
    ASSERT_EQ(parsed.ByteSizeLong(), expected.ByteSizeLong());
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_GT(in_place, 1000);
}

TEST(ScatteredBytesTest, DecodesElementsThatAreCutAnywhere) {
  std::mt19937 random(3);
  for (const auto type : {ElementType::kFloat32, ElementType::kBfloat16, ElementType::kFloat16}) {
    for (const float odd_one : {-2048.0F, std::nanf("")}) {
      std::vector<float> values(3000);
      for (float& value : values) value = static_cast<float>(random() % 200);
      values[random() % values.size()] = odd_one;
      std::string bytes(values.size() * ElementBytes(type), 0);
      EncodeElements(values, type, bytes.data());
      const std::vector<std::string_view> runs = CutAtRandom(random, bytes);
      std::vector<float> decoded(values.size());
      const float largest = ScatteredBytes(runs).Decode(type, decoded);
      EXPECT_TRUE(std::isnan(odd_one) ? std::isnan(largest) : largest == 2048);
      EXPECT_EQ(std::memcmp(decoded.data(), values.data(), values.size() * sizeof(float)), 0);
    }
  }
}

}  // namespace
}  // namespace paramd
