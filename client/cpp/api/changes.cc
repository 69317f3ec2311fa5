#include "paramd/changes.h"

#include "client/cpp/data/change_feed.h"

namespace paramd {

const char* NameOf(Reset reset) { return client::WordsOf(reset).name; }

absl::StatusOr<std::optional<Change>> ChangeReader::Next() { return feed_->Next(); }

}  // namespace paramd
