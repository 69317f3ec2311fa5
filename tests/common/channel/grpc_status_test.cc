#include "common/channel/grpc_status.h"

#include <cmath>
#include <string>

#include "common/base/status.h"
#include "common/wire/error_detail.h"
#include "gtest/gtest.h"

namespace paramd {
namespace {

grpc::Status GrpcAnswer(const absl::Status& status, int shard) {
  return ToGrpc(AsAnswerOf(shard, status));
}

TEST(GrpcStatusTest, AReasonSurvivesRewordingAndTheWire) {
  const absl::Status sent = Within("rows", WithRefusedValue(Invalid("bad"), INFINITY));
  EXPECT_FALSE(IsFromServer(sent));
  const absl::Status got = WithCode(FromGrpc(GrpcAnswer(sent, 2)), absl::StatusCode::kAborted);
  EXPECT_EQ(got.message(), "shard 2: rows: bad");
  EXPECT_EQ(got.code(), absl::StatusCode::kAborted);
  EXPECT_EQ(DetailOf(got).shard(), 2);
  EXPECT_EQ(ReasonOf(got), v1::ErrorDetail::REASON_VALUE_INFINITE);
}

TEST(GrpcStatusTest, OnlyTheDetailMarksAServersError) {
  EXPECT_TRUE(IsFromServer(FromGrpc(GrpcAnswer(absl::NotFoundError("no job"), 0))));
  EXPECT_TRUE(IsFromServer(FromGrpc(GrpcAnswer(absl::NotFoundError("not UTF-8: \xFF"), 0))));
  EXPECT_FALSE(IsFromServer(FromGrpc({grpc::NOT_FOUND, "shard 0: no job"})));
  EXPECT_FALSE(IsFromServer(FromGrpc({grpc::NOT_FOUND, "no job", "\xFF damaged"})));
}

TEST(GrpcStatusTest, OkStaysOk) {
  EXPECT_TRUE(FromGrpc(GrpcAnswer(absl::OkStatus(), 1)).ok());
  EXPECT_TRUE(WithCode(absl::OkStatus(), absl::StatusCode::kAborted).ok());
  EXPECT_TRUE(WithMessage(absl::OkStatus(), "text").ok());
}

TEST(GrpcStatusTest, ALongErrorFitsInDefaultTrailers) {
  EXPECT_GT(GrpcAnswer(absl::InternalError(std::string(9000, 'a')), 0).error_message().size(),
            2000);
  // Each of these bytes travels as three.
  const grpc::Status escaped = GrpcAnswer(absl::InternalError(std::string(9000, '%')), 1023);
  EXPECT_LT(3 * escaped.error_message().size() + escaped.error_details().size() * 4 / 3, 7500);
}

}  // namespace
}  // namespace paramd
