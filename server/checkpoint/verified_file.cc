#include "server/checkpoint/verified_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/base/checksum.h"

namespace paramd::server {
namespace {

// A small read costs a block, and a file's checksums take a two-thousandth of its size.
constexpr int64_t kVerifiedBlockBytes = int64_t{16} << 10;
static_assert(kChunkBytes % kVerifiedBlockBytes == 0);

template <class Visit>
void ForEachBlockSum(std::string_view bytes, const Visit& visit) {
  for (size_t at = 0; at < bytes.size(); at += kVerifiedBlockBytes) {
    const std::string_view block = bytes.substr(at, kVerifiedBlockBytes);
    visit(QuickChecksum({&block, 1}, 0));
  }
}

}  // namespace

Task<absl::StatusOr<VerifiedFile>> VerifiedFile::Open(std::shared_ptr<const OpenFile> file,
                                                      const v1::CheckpointFile& expected,
                                                      BlockSums sums, BulkWork& work) {
  const std::string name = QuotePath(file->path());
  PARAMD_CO_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  if (size != expected.bytes()) {
    co_return absl::DataLossError(
        absl::StrFormat("%s is torn: it has %d bytes, not %d", name, size, expected.bytes()));
  }
  if (sums != nullptr) co_return VerifiedFile(std::move(file), size, std::move(sums));

  auto found = std::make_shared<std::vector<uint64_t>>();
  const VisitBytes note_sums = [&](std::string_view bytes) {
    ForEachBlockSum(bytes, [&](uint64_t sum) { found->push_back(sum); });
  };
  work.Begin("checking " + name, size);
  PARAMD_CO_ASSIGN_OR_RETURN(const std::string checksum,
                             co_await ChecksumOfFile(*file, work, note_sums));
  if (checksum == expected.xxh64()) co_return VerifiedFile(std::move(file), size, std::move(found));
  co_return absl::DataLossError(absl::StrFormat("%s is corrupt: its checksum is %s, not %s", name,
                                                checksum, Quote(expected.xxh64())));
}

absl::Status VerifiedFile::ReadBlocks(int64_t offset, char* to, int64_t bytes) const {
  PARAMD_RETURN_IF_ERROR(file_->ReadAt(offset, to, bytes));
  size_t block = offset / kVerifiedBlockBytes;
  bool is_whole = true;
  ForEachBlockSum({to, static_cast<size_t>(bytes)}, [&](uint64_t sum) {
    is_whole = is_whole && block < sums_->size() && sum == (*sums_)[block];
    if (is_whole) ++block;
  });
  if (is_whole) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("%s is corrupt: the block at byte %d has changed",
                                             QuotePath(path()), block * kVerifiedBlockBytes));
}

absl::Status VerifiedFile::ReadAt(int64_t offset, void* to, size_t bytes) const {
  if (offset < 0 || offset > size_ || bytes > static_cast<size_t>(size_ - offset)) {
    return absl::DataLossError(
        absl::StrFormat("%s ends before byte %d", QuotePath(path()), offset + bytes));
  }
  char* next = static_cast<char*>(to);
  for (const int64_t end = offset + static_cast<int64_t>(bytes); offset < end;) {
    const int64_t within = offset % kVerifiedBlockBytes;
    int64_t count = (end - offset) / kVerifiedBlockBytes * kVerifiedBlockBytes;
    if (within == 0 && count > 0) {
      PARAMD_RETURN_IF_ERROR(ReadBlocks(offset, next, count));
    } else {
      std::array<char, kVerifiedBlockBytes> block;
      const int64_t start = offset - within;
      PARAMD_RETURN_IF_ERROR(
          ReadBlocks(start, block.data(), std::min(kVerifiedBlockBytes, size_ - start)));
      count = std::min(kVerifiedBlockBytes - within, end - offset);
      std::memcpy(next, block.data() + within, count);
    }
    offset += count;
    next += count;
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
