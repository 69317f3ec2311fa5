// Seeded histories of whole clusters. docs/testing.md says how to run more, or one alone.

#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/simulation/history.h"

namespace paramd::server::simulation {
namespace {

constexpr int kBatches = 4;
// With fewer, a batch may lack one of the rarer events.
constexpr uint64_t kEnoughHistories = 2000;
#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kDefaultHistories = kEnoughHistories / 20;
#else
constexpr uint64_t kDefaultHistories = kEnoughHistories;
#endif

// A batch that lacks one of these no longer tests what it is meant to.
constexpr const char* kMustHappen[] = {"abandoned pushes",
                                       "acknowledged pushes",
                                       "bookmarks handed back",
                                       "broken calls of clients",
                                       "broken links between nodes",
                                       "calls that arrived after they broke",
                                       "calls that arrived twice",
                                       "changes read",
                                       "changes that a full disk refused",
                                       "checkpoints read",
                                       "configurations",
                                       "crashes between file operations",
                                       "delayed messages",
                                       "deletions",
                                       "disk errors",
                                       "evictions among changes",
                                       "extensions",
                                       "failed pushes that had committed",
                                       "failed pushes that had not committed",
                                       "failed uses of rows on disk",
                                       "files shared by checkpoints",
                                       "frozen shards",
                                       "frozen workers",
                                       "isolated shards",
                                       "killed workers",
                                       "kills",
                                       "late pushes",
                                       "lookups on pushes",
                                       "lost changes to folders",
                                       "lost messages",
                                       "lost writes",
                                       "metrics",
                                       "orderly stops that saved all jobs",
                                       "power cuts",
                                       "queues for memory",
                                       "readers whose changes were undone",
                                       "reads",
                                       "receipts sent by shards",
                                       "recoveries",
                                       "refused pushes",
                                       "replacements",
                                       "results of steps without some rank",
                                       "results with lost pushes",
                                       "results with lost steps",
                                       "retries that were recognised",
                                       "retries that were recognised after a recovery",
                                       "snapshots",
                                       "steps called off",
                                       "torn writes"};

constexpr const char* kMustHappenWithReplicas[] = {"changes of the map that came after their error",
                                                   "drains",
                                                   "failovers before the cluster had healed",
                                                   "failovers of the leader",
                                                   "healings and moves",
                                                   "leaders that slept through their failover",
                                                   "losses of a last copy",
                                                   "lost disks",
                                                   "nodes without the store",
                                                   "one-way splits",
                                                   "open steps that outlived their epoch",
                                                   "outages of the store",
                                                   "power cuts of all shards",
                                                   "resizes",
                                                   "retries that were recognised after a recovery",
                                                   "splits"};
// A history with replicas is so many times as long.
constexpr uint64_t kCostOfReplicas = 8;

std::optional<uint64_t> NumberFromEnvironment(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr) return std::nullopt;
  uint64_t number = 0;
  EXPECT_TRUE(absl::SimpleAtoi(text, &number)) << name << " must be a number";
  return number;
}

// Says how to run the present history again. Set beforehand, for a process that crashes.
std::string& Advice() {
  static std::string& advice = *new std::string;
  return advice;
}

void PrintAdvice() { static_cast<void>(!write(STDERR_FILENO, Advice().data(), Advice().size())); }

Report RunSeed(uint64_t seed, bool traces = false) {
  Advice() = absl::StrFormat(
      "Seed %d has failed. To run it alone, with a trace and the servers' logs:\n"
      "  PARAMD_SEED=%d build/bin/simulation_test --gtest_filter='*OneSeed*'\n",
      seed, seed);
  return RunHistory(seed, traces);
}

class SimulationTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
#ifndef __SANITIZE_ADDRESS__
    // Otherwise most of the time goes to faulting in the logs' buffers.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 512 << 20);
    std::signal(SIGSEGV, OnCrash);
#endif
    std::signal(SIGABRT, OnCrash);
    std::signal(SIGILL, OnCrash);
  }

 private:
  static void OnCrash(int signal) {
    PrintAdvice();
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
};

class BatchTest : public SimulationTest, public testing::WithParamInterface<int> {
 protected:
  static void RunBatch(uint64_t first, uint64_t cost, std::span<const char* const> must_happen);
};

void BatchTest::RunBatch(uint64_t first, uint64_t cost, std::span<const char* const> must_happen) {
  first += NumberFromEnvironment("PARAMD_FIRST_SEED").value_or(0);
  const uint64_t histories =
      NumberFromEnvironment("PARAMD_HISTORIES").value_or(kDefaultHistories) / cost;
  Counts counts;
  for (uint64_t index = GetParam(); index < histories; index += kBatches) {
    const Report report = RunSeed(first + index);
    ++counts["histories"];
    counts["events"] += report.events;
    for (const auto& [what, count] : report.counts) counts[what] += count;
    ASSERT_TRUE(report.verdict.ok()) << "Broken: " << report.verdict.message() << "\n" << Advice();
  }
  for (const auto& [what, count] : counts) absl::PrintF("%10d %s\n", count, std::string(what));
  if (histories < kEnoughHistories / cost) return;
  for (const char* what : must_happen) EXPECT_GT(counts[what], 0) << what;
}

TEST_P(BatchTest, EveryHistoryKeepsThePromises) { RunBatch(0, 1, kMustHappen); }

TEST_P(BatchTest, SoDoesEveryHistoryWithReplicas) {
  RunBatch(kFirstSeedWithReplicas, kCostOfReplicas, kMustHappenWithReplicas);
}

INSTANTIATE_TEST_SUITE_P(Simulation, BatchTest, testing::Range(0, kBatches));

TEST_F(SimulationTest, OneSeedGoesTheSameWayWithATrace) {
  const uint64_t seed = NumberFromEnvironment("PARAMD_SEED").value_or(0);
  const Report traced = RunSeed(seed, /*traces=*/true);
  ASSERT_TRUE(traced.verdict.ok()) << "Broken: " << traced.verdict.message();
  EXPECT_EQ(RunSeed(seed).hash, traced.hash);
}

constexpr uint64_t kRepeatedSeeds = kDefaultHistories / 50;

TEST_F(SimulationTest, AHistoryDependsOnItsSeedAlone) {
  std::vector<uint64_t> hashes;
  for (uint64_t seed = 0; seed < kRepeatedSeeds; ++seed) hashes.push_back(RunSeed(seed).hash);
  EXPECT_NE(hashes[0], hashes[1]);
  // Backwards, so that each follows other histories than before.
  for (uint64_t seed = kRepeatedSeeds; seed-- > 0;) {
    EXPECT_EQ(RunSeed(seed).hash, hashes[seed]) << "with seed " << seed;
  }
  EXPECT_EQ(RunSeed(kFirstSeedWithReplicas).hash, RunSeed(kFirstSeedWithReplicas).hash);
}

// Its addresses, and so the order of its hash maps, are others.
TEST_F(SimulationTest, AnotherProcessHasTheSameHistories) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  uint64_t hash = 0;
  for (uint64_t seed = 0; seed < kRepeatedSeeds; ++seed) hash = Mix(hash ^ RunSeed(seed).hash);
  // The other process runs this test from its start, and finds the variable set.
  constexpr char kName[] = "PARAMD_HASH_OF_FIRST_PROCESS";
  setenv(kName, absl::StrCat(hash).c_str(), /*overwrite=*/0);
  EXPECT_EXIT(std::_Exit(NumberFromEnvironment(kName) == hash ? 0 : 1), testing::ExitedWithCode(0),
              "");
  unsetenv(kName);
}

}  // namespace

// The sanitizers call these before they report.
extern "C" void __asan_on_error() { PrintAdvice(); }
extern "C" void __ubsan_on_report() { PrintAdvice(); }

}  // namespace paramd::server::simulation
