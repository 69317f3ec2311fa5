#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/bulk_work.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// A shard's weights and optimizer state at one position, written to a file while training goes on.
//
// The writer takes each block and row straight from the model, once. Before a step changes one that
// it has not taken yet, the step copies it. When the memory for copies is spent, the step waits.
// Thread-safe.
class Snapshot {
 public:
  // In the task that changes the model, between two changes. `only` may be null.
  Snapshot(const std::shared_ptr<const Model>& model, const ShardResources& resources,
           const v1::Names* only);

  // For that task, before it changes the tensor, or changes or removes the rows. After a wait it
  // goes on in Lane::kApply.
  Task<> PreserveTensor(int index);
  Task<> PreserveRows(int index, std::span<const int64_t> ids);

  // For another task, once. The file must be empty.
  Task<absl::StatusOr<v1::CheckpointFile>> Write(const OpenFile& file, BulkWork& work);
  int64_t model_bytes() const { return model_->MemoryBytes(); }
  // Nothing more is preserved, and Write fails. Returns at once.
  void Abort();
  // The same, and frees the copies.
  void End();
  bool ended() const { return ended_; }

 private:
  // The image of a block, or those of some rows.
  struct Piece {
    // Of the tensor or store.
    int index = 0;
    int64_t block = -1;
    std::vector<RowStore::Entry> rows = {};
    std::vector<float> images = {};
    MemoryPool::Reservation reservation = {};
  };

  // What a tensor has beside its blocks.
  struct TensorExtras {
    int64_t updates = 0;
    std::vector<float> spanning_norm_states;
  };

  // A table's rows, or its candidates.
  struct Store {
    const RowStore* rows;
    int table;
    bool is_candidates;
    int64_t clock;
  };

  // What Write needs throughout.
  struct Output {
    const OpenFile& file;
    const ShardFileMap& map;
    BulkWork& work;
    // By store.
    std::vector<int64_t> rows_written;
  };

  using Entries = std::span<const RowStore::Entry>;
  // Called under `mu_`.
  using Take = absl::FunctionRef<void(Piece&)>;

  bool HasBlocksDue(int tensor) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  bool IsDue(int store, const RowStore::Entry& row) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // These mark as taken what they copy.
  void TakeBlock(int tensor, Piece& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void TakeRows(int store, Entries rows, Piece& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Task<> PreserveStore(int store, std::span<const int64_t> ids);
  // Waits for memory, and keeps what `take` gives for the writer. False if that is not needed, or
  // no longer is. `is_needed` is called under `mu_`.
  Task<bool> KeepCopy(int64_t floats, absl::FunctionRef<bool()> is_needed, Take take);

  Task<absl::Status> WriteTensor(int tensor, Output& out);
  Task<absl::Status> WriteStore(int store, Output& out);
  // Writes the copies that wait, then what `take` gives.
  Task<absl::Status> WriteNext(Take take, Output& out);
  absl::Status WritePiece(const Piece& piece, Output& out) const;

  // Only the constructor changes these.
  const std::shared_ptr<const Model> model_;
  const ShardResources& resources_;
  // From an index in the job to one in `model_`, for those that it has.
  absl::flat_hash_map<int, int> tensor_places_;
  absl::flat_hash_map<int, int> table_places_;
  std::vector<ShardFileMap::Counts> counts_;
  // Where each table's entries start in `stores_`, and where the last one's end.
  std::vector<int> first_stores_;
  std::vector<TensorExtras> tensors_;
  std::vector<Store> stores_;

  // Notified when the writer takes a piece, which it does after it has freed the last.
  Signal writer_moved_;
  // Taken before the locks of the model.
  mutable absl::Mutex mu_;
  // By tensor. Blocks are taken in order, by whoever comes first.
  std::vector<int64_t> blocks_taken_ ABSL_GUARDED_BY(mu_);
  // By store and slot. A slot that held no row counts as taken.
  std::vector<std::vector<bool>> slots_taken_ ABSL_GUARDED_BY(mu_);
  std::deque<Piece> copies_ ABSL_GUARDED_BY(mu_);
  // Abort does not wait for the lock, which is held while a piece is copied.
  std::atomic<bool> ended_ = false;
};

}  // namespace paramd::server
