#include "common/channel/grpc_status.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "common/base/encoding.h"
#include "common/base/text.h"
#include "common/wire/error_detail.h"

namespace paramd {
namespace {

constexpr size_t kMaxErrorBytes = 2000;
// Clients accept 8 KiB of trailers. This leaves room for the other fields.
constexpr size_t kMaxTrailerBytes = 7000;
// What fits even if every byte is escaped.
constexpr size_t kMaxEscapedErrorBytes = 1500;

// The text travels twice: percent-encoded, and within the details in base 64.
size_t TrailerBytes(std::string_view text) {
  const size_t escaped = std::count_if(text.begin(), text.end(), [](unsigned char byte) {
    return byte < ' ' || byte > '~' || byte == '%';
  });
  return text.size() + 2 * escaped + text.size() * 4 / 3;
}

}  // namespace

absl::Status AsAnswerOf(int shard, const absl::Status& status) {
  if (status.ok()) return status;
  const std::string whole(status.message());
  std::string text = Shorten(whole, kMaxErrorBytes);
  if (TrailerBytes(text) > kMaxTrailerBytes) text = Shorten(whole, kMaxEscapedErrorBytes);
  v1::ErrorDetail detail = DetailOf(status);
  detail.set_shard(shard);
  if (shard >= 0) text = absl::StrCat("shard ", shard, ": ", text);
  return WithDetail({status.code(), text}, detail);
}

grpc::Status ToGrpc(const absl::Status& answer) {
  if (answer.ok()) return grpc::Status::OK;
  const std::string text(answer.message());
  v1::RpcStatus details;
  details.set_code(static_cast<int>(answer.code()));
  // Stock readers want the same text here, but parse nothing if it is not UTF-8.
  if (IsUtf8(text)) details.set_message(text);
  details.add_details()->PackFrom(DetailOf(answer));
  return {static_cast<grpc::StatusCode>(answer.code()), text, details.SerializeAsString()};
}

direct::v1::Status ToDirect(const absl::Status& answer) {
  direct::v1::Status status;
  if (answer.ok()) return status;
  status.set_code(static_cast<int>(answer.code()));
  status.set_message(std::string(answer.message()));
  *status.mutable_detail() = DetailOf(answer);
  return status;
}

absl::Status FromDirect(const direct::v1::Status& status) {
  if (status.code() == 0) return absl::OkStatus();
  return WithDetail({static_cast<absl::StatusCode>(status.code()), status.message()},
                    status.detail());
}

absl::Status FromGrpc(const grpc::Status& status) {
  absl::Status converted(static_cast<absl::StatusCode>(status.error_code()),
                         status.error_message());
  v1::RpcStatus details;
  if (status.ok() || !details.ParseFromString(status.error_details())) return converted;
  for (const google::protobuf::Any& detail : details.details()) {
    if (detail.Is<v1::ErrorDetail>()) {
      converted.SetPayload(kErrorDetailUrl, absl::Cord(detail.value()));
    }
  }
  return converted;
}

}  // namespace paramd
