#include "server/records/early_changes.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"
#include "server/records/step_edits.h"

namespace paramd::server {
namespace {

// Enough for the weights and the state of the largest job.
constexpr size_t kMaxFingerprints = 2 * static_cast<size_t>(kMaxTensorsAndTables);
constexpr size_t kMaxEarlyChanges = 4096;

}  // namespace

EarlyChanges::EarlyChanges(const store::JobState& state) {
  for (const store::EarlyChange& saved : state.early_changes()) {
    if (saved.fingerprints().empty()) continue;
    Entry& entry = FindOrAdd({saved.fingerprints().begin(), saved.fingerprints().end()});
    for (const uint64_t id : saved.worker_ids()) entry.writers.push_back({id});
  }
}

EarlyChanges::EarlyChanges(const EarlyChanges& other) {
  for (const Entry& entry : other.entries_) FindOrAdd(entry.fingerprints).writers = entry.writers;
}

void EarlyChanges::Add(const peer::Commit& commit, int64_t position) {
  while (commit.has_step() && by_fingerprint_.contains(kEditOfStep)) {
    entries_.splice(entries_.begin(), entries_, by_fingerprint_[kEditOfStep].back());
    ForgetOldest();
  }
  if (commit.fingerprints().empty()) return;
  std::vector<Writer>& writers =
      FindOrAdd({commit.fingerprints().begin(), commit.fingerprints().end()}).writers;
  if (writers.size() >= static_cast<size_t>(kMaxWorkers)) writers.erase(writers.begin());
  writers.push_back({commit.id().worker_id(), position});
  while (fingerprint_count_ > kMaxFingerprints || entries_.size() > kMaxEarlyChanges) {
    ForgetOldest();
  }
}

void EarlyChanges::Save(store::JobState& state) const {
  for (const Entry& entry : entries_) {
    store::EarlyChange& saved = *state.add_early_changes();
    saved.mutable_fingerprints()->Add(entry.fingerprints.begin(), entry.fingerprints.end());
    for (const Writer& writer : entry.writers) saved.add_worker_ids(writer.id);
  }
}

std::vector<EarlyChanges::Writer> EarlyChanges::WritersOf(uint64_t fingerprint) const {
  std::vector<Writer> writers;
  const auto found = by_fingerprint_.find(fingerprint);
  if (found == by_fingerprint_.end()) return writers;
  for (const auto& entry : found->second) {
    writers.insert(writers.end(), entry->writers.begin(), entry->writers.end());
  }
  return writers;
}

EarlyChanges::Entry& EarlyChanges::FindOrAdd(std::vector<uint64_t> fingerprints) {
  for (const auto& entry : by_fingerprint_[fingerprints.front()]) {
    if (entry->fingerprints != fingerprints) continue;
    entries_.splice(entries_.end(), entries_, entry);
    return *entry;
  }
  const auto entry = entries_.insert(entries_.end(), Entry{std::move(fingerprints)});
  for (const uint64_t one : entry->fingerprints) by_fingerprint_[one].push_back(entry);
  fingerprint_count_ += entry->fingerprints.size();
  return *entry;
}

void EarlyChanges::ForgetOldest() {
  for (const uint64_t one : entries_.front().fingerprints) {
    std::vector<Entries::iterator>& holders = by_fingerprint_[one];
    std::erase(holders, entries_.begin());
    if (holders.empty()) by_fingerprint_.erase(one);
  }
  fingerprint_count_ -= entries_.front().fingerprints.size();
  entries_.pop_front();
}

}  // namespace paramd::server
