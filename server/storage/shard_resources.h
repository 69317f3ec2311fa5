#pragma once

#include <cstddef>

#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"
#include "server/base/executor.h"
#include "server/base/memory_pool.h"

namespace paramd::server {

class DataFolder;
class RowBudget;
class StagingGate;

// What all jobs of a shard share. Each member is thread-safe.
struct ShardResources {
  static constexpr int64_t kLeastSavingBytes = int64_t{1} << 20;

  // How many of `count` pieces of work go into one call to the back end. The CPU takes them one by
  // one, so that threads share them and each lock is held briefly. A GPU takes them all.
  size_t BatchSize(size_t count) const { return backend.traits().wants_whole_batches ? count : 1; }

  // Calls work(first, end) for each batch of [0, count), perhaps on several threads.
  template <class Work>
  void ForEachBatch(size_t count, size_t total_floats, const Work& work) const {
    if (count == 0) return;
    const size_t size = BatchSize(count);
    threads.ParallelFor(count / size, total_floats,
                        [&](size_t i) { work(i * size, (i + 1) * size); });
  }

  // The share of each job that it holds.
  int partition;
  int partition_count;
  Executor& executor;
  const kernels::Backend& backend;
  kernels::ThreadPool& threads;
  MemoryPool& memory;
  RowBudget& row_budget;
  StagingGate& staging;
  // Null with --in-memory.
  const DataFolder* folder;
  // A checkpoint has only changes if that saves so much, since it then depends on others' files.
  int64_t least_saving_bytes = kLeastSavingBytes;
};

}  // namespace paramd::server
