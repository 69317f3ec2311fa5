#include "client/cpp/data/change_cursor.h"

#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/base/status.h"

namespace paramd::client {

// The shards' cursors have no spaces.
ChangeCursor ChangeCursor::Parse(const std::string& text) {
  const std::vector<std::string> words =
      absl::StrSplit(text, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty());
  if (words.size() == 2) return {words[0], words[1]};
  // The shards refuse what is no cursor.
  return {words.size() == 1 ? words[0] : text};
}

std::string ChangeCursor::ToText() const { return partial.empty() ? whole : whole + ' ' + partial; }

absl::StatusOr<std::unique_ptr<ChangeCall>> ChangeCursor::Open(
    const std::shared_ptr<const Cluster>& cluster, v1::OpenChangesRequest request) const {
  if (!partial.empty()) request.clear_wait_seconds();
  request.set_since(whole);
  auto call = std::make_unique<ChangeCall>(cluster);
  PARAMD_RETURN_IF_ERROR(call->Open(request));
  if (partial.empty() || ResetOf(call->opened()) != Reset::kNone) return call;

  // These changes cover the part that the reader has, unless a recovery has undone that part. The
  // question comes second, so that no recovery can slip in between.
  request.set_since(partial);
  auto check = std::make_unique<ChangeCall>(cluster);
  PARAMD_RETURN_IF_ERROR(check->Open(request));
  return ResetOf(check->opened()) == Reset::kNone ? std::move(call) : std::move(check);
}

Reset ResetOf(const v1::OpenChangesResponse& opened) {
  switch (opened.reset()) {
    case v1::RESET_CAUSE_UNSPECIFIED:
      return Reset::kNone;
    case v1::RESET_CAUSE_TOO_OLD:
      return Reset::kTooOld;
    case v1::RESET_CAUSE_UNDONE:
      return Reset::kUndone;
    case v1::RESET_CAUSE_OTHER_JOB:
      return Reset::kReplaced;
    default:
      return Reset::kNoCursor;
  }
}

ResetWords WordsOf(Reset reset) {
  switch (reset) {
    case Reset::kNoCursor:
      return {"no_cursor", "there is no cursor to go on from"};
    case Reset::kTooOld:
      return {"too_old", "the shards no longer remember all that was deleted since the cursor"};
    case Reset::kUndone:
      return {"undone", "a recovery has undone the step of the cursor"};
    case Reset::kReplaced:
      return {"replaced", "the cursor is of another job"};
    case Reset::kNone:
      break;
  }
  return {"", ""};
}

}  // namespace paramd::client
