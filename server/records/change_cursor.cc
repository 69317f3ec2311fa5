#include "server/records/change_cursor.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/records/records.h"

namespace paramd::server {
namespace {

constexpr size_t kSealBytes = 4;

// A cursor that was cut short would still parse, and changes would be missed.
std::string SealOf(const std::string& bytes) {
  const uint64_t hash = MixText(0, bytes);
  return {reinterpret_cast<const char*>(&hash), kSealBytes};
}

}  // namespace

absl::StatusOr<ChangeCursor> ChangeCursor::Parse(const std::string& text) {
  const auto refuse = [&] {
    return Invalid("%s is not a cursor that paramd has given", Quote(text));
  };
  std::string bytes;
  if (!absl::WebSafeBase64Unescape(absl::StripAsciiWhitespace(text), &bytes) ||
      bytes.size() < kSealBytes) {
    return refuse();
  }
  const std::string content = bytes.substr(0, bytes.size() - kSealBytes);
  store::ChangeCursor stored;
  if (!bytes.ends_with(SealOf(content)) || !stored.ParseFromString(content) ||
      stored.position() < 0) {
    return refuse();
  }
  ChangeCursor cursor{stored.job_id(), stored.position(), stored.origin()};
  for (int64_t clock = 0; const int64_t more : stored.clocks()) {
    if (more < -clock || more > kMaxStep - clock) return refuse();
    cursor.clocks.push_back(clock += more);
  }
  return cursor;
}

std::string ChangeCursor::ToText() const {
  store::ChangeCursor stored;
  stored.set_job_id(job_id);
  stored.set_position(position);
  stored.set_origin(origin);
  for (size_t i = 0; i < clocks.size(); ++i)
    stored.add_clocks(clocks[i] - (i > 0 ? clocks[i - 1] : 0));
  const std::string content = stored.SerializeAsString();
  return absl::WebSafeBase64Escape(content + SealOf(content));
}

}  // namespace paramd::server
