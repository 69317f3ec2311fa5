#include "common/channel/frame_connection.h"

#include <sys/socket.h>

#include <random>

#include "gtest/gtest.h"
#include "paramd/v1/service.pb.h"

namespace paramd {
namespace {

bool AdmitAll(size_t /*bytes*/) { return true; }
bool AdmitNone(size_t /*bytes*/) { return false; }

class FrameConnectionTest : public testing::TestWithParam<bool> {
 protected:
  FrameConnectionTest() {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data());
    client_.emplace(UniqueFd(ends[0]));
    shard_.emplace(UniqueFd(ends[1]));
    if (!GetParam()) return;
    const MemoryOffer offer = MemoryOffer::Open().value();
    const MemoryRequest request = MemoryRequest::Send(offer.message()).value();
    shard_->SetSharedMemory(offer.Grant().value(), SharedMemory::Direction::kToClient);
    client_->SetSharedMemory(request.Take().value(), SharedMemory::Direction::kToShard);
  }

  void Send(const std::vector<float>& values) {
    MessageWriter message = client_->NewMessage();
    message.AddPiece(v1::Chunk::kDenseFieldNumber, v1::Tensor(), values, ElementType::kFloat32);
    message.Enclose(v1::WriteRequest::kChunkFieldNumber);
    client_->Queue(FrameKind::kMessage, message);
  }

  Frame Receive(FrameConnection::Admit admit) {
    while (true) {
      client_->Flush().value();
      if (std::optional<Frame> frame = shard_->Receive(admit).value()) return *frame;
    }
  }

  void ExchangeReleases() {
    do {
      client_->Flush().value();
      ASSERT_FALSE(shard_->Receive(AdmitNone).value());
    } while (client_->has_unsent());
    ASSERT_FALSE(client_->Receive(AdmitNone).value());
  }

  std::optional<FrameConnection> client_;
  std::optional<FrameConnection> shard_;
};

TEST_P(FrameConnectionTest, MessagesOfAnySizeArriveWhole) {
  std::mt19937 random(1);
  const size_t slot_floats = SharedMemory::kSlotBytes / sizeof(float);
  std::vector<size_t> sizes = {0, 1, 240, 250, 1020, 1030, 8191, 8192, 3 * slot_floats};
  for (size_t size = slot_floats - 9; size <= slot_floats; ++size) sizes.push_back(size);
  for (const size_t size : sizes) {
    std::vector<float> sent(size);
    for (float& value : sent) value = static_cast<float>(random() % 1000);
    ASSERT_TRUE(client_->has_free_slot());
    Send(sent);
    v1::WriteRequest request;
    MessageReader reader;
    ASSERT_TRUE(Receive(AdmitAll).Parse(request, &reader)) << size;
    ScatteredBytes data = reader.DataOf(request.chunk().dense(0));
    std::vector<float> received(data.size() / sizeof(float));
    data.Widen(ElementType::kFloat32, received);
    EXPECT_EQ(received, sent);
    ExchangeReleases();
  }
}

TEST_P(FrameConnectionTest, WhatIsSkippedFreesNoSlotOfTheNextCall) {
  const std::vector<float> values(5000, 1);
  for (size_t i = 0; i < SharedMemory::kSlots; ++i) Send(values);
  client_->FreeAllSlots();
  for (size_t i = 0; i < SharedMemory::kSlots; ++i) Send(values);
  for (size_t i = 0; i < SharedMemory::kSlots; ++i) EXPECT_EQ(Receive(AdmitNone).bytes, nullptr);
  EXPECT_NE(Receive(AdmitAll).bytes, nullptr);
  ASSERT_FALSE(client_->Receive(AdmitNone).value());
  EXPECT_EQ(client_->has_free_slot(), !GetParam());
}

TEST_P(FrameConnectionTest, ACopyOfSharedDataStaysAsItWas) {
  Send(std::vector<float>(5000, 1));
  v1::WriteRequest request;
  MessageReader reader;
  ASSERT_TRUE(Receive(AdmitAll).Parse(request, &reader));
  reader.CopySharedData();
  client_->FreeAllSlots();
  Send(std::vector<float>(5000, 2));
  std::vector<float> received(5000);
  EXPECT_EQ(reader.DataOf(request.chunk().dense(0)).Decode(ElementType::kFloat32, received), 1);
}

INSTANTIATE_TEST_SUITE_P(WithSharedMemory, FrameConnectionTest, testing::Bool());

}  // namespace
}  // namespace paramd
