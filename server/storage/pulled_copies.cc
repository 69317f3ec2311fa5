#include "server/storage/pulled_copies.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "common/base/limits.h"
#include "common/wire/compression.h"
#include "server/base/checksum.h"

namespace paramd::server {
namespace {

// An async worker sees about one update for each reader between its pulls.
constexpr int64_t kUpdatesBehindPerReader = 4;
constexpr int64_t kMaxUpdatesBehind = 256;

// Brings `held` closer to the weights, and returns what does so. Empty if they are the
// better thing to send.
std::string MoveTowards(std::span<const float> weights, const v1::Codec& codec,
                        std::vector<float>& held) {
  std::vector<float> change(held.size());
  std::ranges::transform(weights, held, change.begin(), std::minus());
  if (!(LargestMagnitude(change) <= kMaxMagnitude)) return {};
  std::string compressed = Compress(change, codec);
  if (compressed.size() > weights.size_bytes() || !Decompress(compressed, change).ok()) return {};
  std::ranges::transform(held, change, held.begin(), std::plus());
  return compressed;
}

}  // namespace

PulledCopies::Reader& PulledCopies::FindOrAdd(uint64_t id) {
  const auto found = std::ranges::find(readers_, id, &Reader::id);
  if (found != readers_.end()) return *found;
  if (readers_.size() == kMaxCompressedReaders) readers_.erase(readers_.begin());
  return readers_.emplace_back(Reader{id});
}

std::shared_ptr<const PulledCopies::Copy> PulledCopies::Share(std::vector<float> values,
                                                              MemoryPool& memory) const {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                               values.size() * sizeof(float));
  // A hash, so that no restart or failover can give one version to other values.
  const uint64_t version = std::max(QuickChecksum({&bytes, 1}, 0), kSkippedVersion + 1);
  for (const Reader& reader : readers_) {
    for (const auto* copy : {&reader.newest, &reader.earlier}) {
      if (*copy != nullptr && (*copy)->version == version && !(*copy)->values->expired())
        return *copy;
    }
  }
  Copy copy{version, memory.TryCache(std::move(values))};
  return copy.values == nullptr ? nullptr : std::make_shared<Copy>(std::move(copy));
}

PulledCopies::Answer PulledCopies::Pull(const Request& request, std::span<const float> weights,
                                        int64_t updates) {
  Reader& reader = FindOrAdd(request.pull.reader());
  const auto is_held = [&](const std::shared_ptr<const Copy>& copy) {
    return copy != nullptr && copy->version == request.version;
  };
  if (!is_held(reader.earlier)) reader.earlier = is_held(reader.newest) ? reader.newest : nullptr;
  reader.newest = nullptr;
  reader.updates = updates;

  Answer answer;
  std::vector<float> values;
  if (const auto held = reader.earlier != nullptr ? reader.earlier->values->lock() : nullptr) {
    values = *held;
    answer.change = MoveTowards(weights, request.pull.codec(), values);
  }
  if (answer.change.empty()) values.assign(weights.begin(), weights.end());
  reader.newest = Share(std::move(values), request.memory);
  if (reader.newest == nullptr) {
    reader.earlier = nullptr;
    return {};
  }
  answer.version = reader.newest->version;
  return answer;
}

void PulledCopies::DropReadersBehind(int64_t updates) {
  const int64_t most = std::min(kUpdatesBehindPerReader * std::ssize(readers_), kMaxUpdatesBehind);
  std::erase_if(readers_, [&](const Reader& reader) { return updates - reader.updates > most; });
}

}  // namespace paramd::server
