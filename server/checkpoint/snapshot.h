#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/progress_log.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// A shard's weights and optimizer state at one position, written to a file while training goes on.
//
// The writer takes each block and row straight from the model, once. Before a step changes one that
// it has not taken yet, the step copies it. When the memory for copies is spent, the step waits.
class Snapshot {
 public:
  // On the thread that changes the model, between two changes. `only` may be null.
  Snapshot(const std::shared_ptr<const Model>& model, const ShardResources& resources,
           const v1::Names* only);

  // For that thread, before it changes the tensor, or changes or removes the rows.
  void PreserveTensor(int index);
  void PreserveRows(int index, std::span<const int64_t> ids);

  // For another thread, once. The file must be empty.
  absl::StatusOr<v1::CheckpointFile> Write(const File& file);
  int64_t model_bytes() const { return model_->MemoryBytes(); }
  // Nothing more is preserved, and Write fails.
  void End();
  bool ended() const;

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

  struct TensorProgress {
    int64_t updates = 0;
    std::vector<float> spanning_norm_states;
    // Blocks are taken in order, by whoever comes first.
    int64_t blocks_taken = 0;
  };

  // Of a table's rows, or of its candidates.
  struct StoreProgress {
    const RowStore* store;
    int table;
    bool is_candidates;
    int64_t clock;
    // By slot. One that held no row counts as taken.
    std::vector<bool> taken;
    // Only the writer touches this.
    int64_t rows_written = 0;

    bool IsDue(const RowStore::Entry& row) const {
      return row.slot < taken.size() && !taken[row.slot];
    }
  };

  void PreserveStore(int store, std::span<const int64_t> ids);
  // These need `mu_`. They mark as taken what they copy.
  void TakeBlock(int tensor, Piece& piece);
  void TakeRows(int store, std::span<const RowStore::Entry> rows, Piece& piece);
  // Needs `mu_`. Waits while there is no memory. Empty once the copy is not needed after all.
  template <class Needed>
  std::optional<MemoryPool::Reservation> AwaitMemory(int64_t floats, const Needed& needed);

  absl::Status WriteAll(const File& file, const ShardFileMap& map);
  // Writes the copies that wait, then what take(piece) gives.
  template <class Take>
  absl::Status WriteNext(const File& file, const ShardFileMap& map, const Take& take);
  absl::Status WritePiece(const File& file, const ShardFileMap& map, const Piece& piece);

  const std::shared_ptr<const Model> model_;
  const ShardResources& resources_;
  // From an index in the job to one in `model_`, for those that it has.
  absl::flat_hash_map<int, int> tensor_places_;
  absl::flat_hash_map<int, int> table_places_;
  std::vector<ShardFileMap::Counts> counts_;
  // Where each table's entries start in `stores_`, and where the last one's end.
  std::vector<int> first_stores_;
  // Only the writer touches it.
  std::optional<ProgressLog> progress_;

  // Guards all below. Taken before the locks of the model.
  mutable absl::Mutex mu_;
  std::vector<TensorProgress> tensors_;
  std::vector<StoreProgress> stores_;
  std::deque<Piece> copies_;
  int64_t pieces_written_ = 0;
  bool ended_ = false;
};

}  // namespace paramd::server
