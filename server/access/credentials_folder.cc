#include "server/access/credentials_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/net/credentials.h"
#include "openssl/err.h"
#include "openssl/rand.h"

namespace paramd::server {
namespace {

constexpr char kCaKeyFileName[] = "ca.key";
constexpr absl::Duration kRenewalMargin = absl::Hours(365 * 24);
constexpr absl::Duration kLockPatience = absl::Seconds(30);

absl::StatusOr<std::string> NewToken() {
  std::array<char, 32> bytes{};
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()) != 1) {
    return absl::InternalError("the system gives no random numbers");
  }
  return absl::BytesToHexString({bytes.data(), bytes.size()}) + "\n";
}

// Shards that share the folder may all be starting.
absl::StatusOr<File> LockFolder(const Path& folder) {
  PARAMD_ASSIGN_OR_RETURN(File lock, File::Open(folder));
  for (const absl::Time end = absl::Now() + kLockPatience; absl::Now() < end;) {
    PARAMD_ASSIGN_OR_RETURN(const bool locked, lock.TryLock());
    if (locked) return lock;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return Forbidden("another process keeps %s locked", QuotePath(folder));
}

// Gathers the changes to a folder, so that a refusal leaves it as it was.
class FolderChanges {
 public:
  explicit FolderChanges(Path folder) : folder_(std::move(folder)) {}

  std::string Describe(const Path& name) const { return QuotePath(folder_ / name); }
  // On the disk.
  bool Has(const Path& name) const { return Exists(folder_ / name); }

  absl::StatusOr<std::string> Read(const Path& name) const {
    for (const auto& [changed, content] : changes_) {
      if (changed == name) return content;
    }
    return ReadWholeFile(folder_ / name);
  }

  void Set(const Path& name, std::string content) {
    if (const auto old = Read(name); !old.ok() || *old != content) {
      changes_.emplace_back(name, std::move(content));
    }
  }

  // `dependents` are files whose holders a new one would lock out.
  template <class Make>
  absl::StatusOr<std::string> ReadOrMake(const Path& name, const std::vector<Path>& dependents,
                                         const Make& make) {
    if (Has(name)) return Read(name);
    for (const Path& dependent : dependents) {
      if (!Has(dependent)) continue;
      return Forbidden(
          "%s is missing, and a new one would lock out whoever holds %s. Put it back, or remove "
          "that too and hand out the new files",
          Describe(name), Describe(dependent));
    }
    PARAMD_ASSIGN_OR_RETURN(std::string content, make());
    changes_.emplace_back(name, content);
    return content;
  }

  // In order, so that the next run completes one that was cut short.
  absl::StatusOr<std::vector<std::string>> Write() const {
    std::vector<std::string> written;
    for (const auto& [name, content] : changes_) {
      PARAMD_RETURN_IF_ERROR(MakeFolders((folder_ / name).parent_path()));
      PARAMD_RETURN_IF_ERROR(PublishWholeFile(folder_ / name, content));
      written.push_back(name);
    }
    return written;
  }

 private:
  const Path folder_;
  std::vector<std::pair<Path, std::string>> changes_;
};

absl::StatusOr<std::string> CompleteAuthority(FolderChanges& files) {
  const std::vector<Path> dependents = {kCertificateFileName, Path(kWorkerFolderName) / kCaFileName,
                                        Path(kObserverFolderName) / kCaFileName};
  return files.ReadOrMake(kCaFileName, dependents, [&]() -> absl::StatusOr<std::string> {
    PARAMD_ASSIGN_OR_RETURN(const std::string key,
                            files.ReadOrMake(kCaKeyFileName, {}, NewPrivateKey));
    return NewAuthority(key);
  });
}

absl::StatusOr<IssuedCertificate> CompleteCertificate(FolderChanges& files,
                                                      const std::string& authorities,
                                                      HostNames hosts) {
  hosts.insert({"localhost", "127.0.0.1", "::1"});
  // The key stays, so that a running shard finds a matching pair at every moment.
  PARAMD_ASSIGN_OR_RETURN(const std::string key,
                          files.ReadOrMake(kKeyFileName, {kCertificateFileName}, NewPrivateKey));
  const absl::StatusOr<std::string> authority_key = files.Read(kCaKeyFileName);
  if (files.Has(kCertificateFileName)) {
    PARAMD_ASSIGN_OR_RETURN(const std::string text, files.Read(kCertificateFileName));
    absl::StatusOr<IssuedCertificate> old = InspectCertificate(text, key, authorities);
    if (!old.ok()) {
      return Within(files.Describe(kCertificateFileName) + " is left as it is", old.status());
    }
    const absl::Duration margin = authority_key.ok() ? kRenewalMargin : absl::ZeroDuration();
    if (std::ranges::includes(old->hosts, hosts) && old->expiry > absl::Now() + margin) return old;
    hosts.merge(old->hosts);
  }
  if (!authority_key.ok()) {
    return Within("a new certificate needs the CA's key", authority_key.status());
  }
  PARAMD_ASSIGN_OR_RETURN(const std::string issued,
                          IssueCertificate(key, hosts, authorities, *authority_key));
  files.Set(kCertificateFileName, issued);
  return InspectCertificate(issued, key, authorities);
}

absl::Status CompleteRole(FolderChanges& files, const std::string& authorities,
                          const char* token_file, const Path& role) {
  PARAMD_ASSIGN_OR_RETURN(const std::string text,
                          files.ReadOrMake(token_file, {role / kTokenFileName}, NewToken));
  PARAMD_ASSIGN_OR_RETURN(const Tokens tokens,
                          ParseTokens(files.Describe(token_file), text, kMinAcceptedTokenBytes));
  files.Set(role / kCaFileName, authorities);
  if (!tokens.empty()) files.Set(role / kTokenFileName, tokens.front() + "\n");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CredentialsReport> CompleteCredentials(const Path& folder, const HostNames& hosts) {
  const absl::Cleanup restore = [old = umask(S_IRWXG | S_IRWXO)] {
    umask(old);
    ERR_clear_error();
  };
  PARAMD_RETURN_IF_ERROR(MakeFolders(folder));
  PARAMD_ASSIGN_OR_RETURN(const File lock, LockFolder(folder));
  FolderChanges files(folder);
  CredentialsReport report;
  PARAMD_ASSIGN_OR_RETURN(const std::string authorities, CompleteAuthority(files));
  PARAMD_ASSIGN_OR_RETURN(report.certificate, CompleteCertificate(files, authorities, hosts));
  PARAMD_RETURN_IF_ERROR(CompleteRole(files, authorities, kTokenFileName, kWorkerFolderName));
  PARAMD_RETURN_IF_ERROR(CompleteRole(files, authorities, kReadTokenFileName, kObserverFolderName));
  PARAMD_ASSIGN_OR_RETURN(report.written, files.Write());
  return report;
}

}  // namespace paramd::server
