#include "server/records/job_identity.h"

#include "absl/strings/str_cat.h"
#include "common/base/hash.h"
#include "common/base/text.h"

namespace paramd::server {

uint64_t JobIdentity::Seal(uint64_t digest, int replica, int64_t part) const {
  return Mix(Mix(Mix(secret ^ digest) + replica) + part) ^ Mix(secret);
}

absl::Status NoSuchJob(const std::string& name, const v1::Cursor& cursor,
                       const std::vector<std::string>& known) {
  if (cursor.job_id() == 0) {
    return absl::NotFoundError(absl::StrCat("unknown job ", Quote(name), Suggest(name, known)));
  }
  return absl::NotFoundError(
      absl::StrCat("job ", Quote(name),
                   " is gone: it was deleted or replaced, or shard 0 restarted without its data"));
}

absl::Status BeingTakenOver(const std::string& name) {
  return absl::UnavailableError(
      absl::StrCat("job ", Quote(name), " pauses, because the cluster's map has changed"));
}

}  // namespace paramd::server
