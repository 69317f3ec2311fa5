#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/bulk_work.h"
#include "server/records/change_cursor.h"
#include "server/storage/model.h"
#include "server/storage/row_capture.h"

namespace paramd::server {

// A shard's weights at one position, or those that had changed by then, to be written elsewhere
// while training goes on.
//
// The writer takes each block and row straight from the model, once. Before a step changes one that
// it has not taken yet, the step copies it. When the memory for copies is spent, the step waits.
// Thread-safe.
class Snapshot {
 public:
  struct Options {
    // May be null.
    const v1::Names* only = nullptr;
    // May be null. CanTellChanges must hold for it.
    const ChangeCursor* since = nullptr;
    // With kImage it also has candidates, and tensors that await their values.
    RowView view = RowView::kImage;
    bool has_journals = false;
  };
  // A block, whose floats are in `rows.values`, or some rows.
  struct Piece {
    int64_t bytes() const;

    // Of the tensor or store.
    int index = 0;
    int64_t block = -1;
    HostRows rows = {};
    // Ids that have changed, and have no row.
    std::vector<int64_t> deleted = {};
  };
  // What a tensor has beside its blocks.
  struct Tensor {
    bool is_included = false;
    int64_t updates = 0;
    std::vector<float> spanning_norm_states;
  };
  // A table's rows, or its candidates.
  struct Store {
    std::unique_ptr<RowCapture> rows;
    int table;
    bool is_candidates;
    IdJournal::Excerpt journal = {};
  };
  // It may take what the piece holds.
  using Sink = absl::FunctionRef<absl::Status(Piece&)>;

  // These two are for the task that changes the model, between two changes.
  static bool CanTellChanges(const Model& model, const ChangeCursor& since, RowView view);
  Snapshot(const std::shared_ptr<const Model>& model, const ShardResources& resources,
           const Options& options);

  // For that task, before it changes the tensor, or changes or removes the rows. After a wait it
  // goes on in Lane::kApply.
  Task<> PreserveTensor(int index);
  Task<> PreserveRows(int index, const StripedIds& ids);
  // Whether it still needs those calls.
  bool is_preserving() const { return !ended_ && !has_all_from_memory_; }

  // For another task, once: gives `sink` every piece, in any order.
  Task<absl::Status> Drain(Sink sink, BulkWork& work);

  // The indices of pieces are those of these three.
  const Model& model() const { return *model_; }
  const std::vector<Tensor>& tensors() const { return tensors_; }
  const std::vector<Store>& stores() const { return stores_; }
  bool has_only_changes() const { return has_only_changes_; }
  // Of its pieces, without changed rows on disk, and of those of a snapshot of everything.
  int64_t known_bytes() const { return known_bytes_; }
  int64_t whole_bytes() const { return whole_bytes_; }
  // Until it is drained: by store, unless only reading the disk can tell.
  std::optional<std::vector<int64_t>> CountRows() const;

  // Nothing more is preserved, and Drain fails. Returns at once.
  void Abort();
  // The same, and frees the copies.
  void End();
  bool ended() const { return ended_; }

 private:
  struct Copy {
    Piece piece;
    MemoryPool::Reservation reservation;
  };
  // Called under `mu_`.
  using Take = absl::FunctionRef<void(Piece&)>;

  void AddTensor(int index, const Options& options);
  void AddStore(int table, bool is_candidates, std::optional<RowCapture::Since> since,
                const Options& options);
  int64_t BlockFloats(int tensor, int64_t block) const;
  bool HasBlocksDue(int tensor) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void TakeBlock(int tensor, Piece& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Task<> PreserveStore(int store, const StripedIds& ids);
  // Waits for memory, and keeps what `take` gives for the writer. False if that is not needed, or
  // no longer is. `is_needed` is called under `mu_`.
  Task<bool> KeepCopy(int64_t bytes, absl::FunctionRef<bool()> is_needed, Take take);

  // Passes on the copies that wait and what `take` gives, until there is nothing of either.
  Task<absl::Status> DrainMemory(Take take, Sink sink, BulkWork& work);
  Task<absl::Status> DrainDisk(int store, Sink sink, BulkWork& work);
  absl::Status CheckGoesOn() const;

  // Only the constructor changes these.
  const std::shared_ptr<const Model> model_;
  const ShardResources& resources_;
  const RowView view_;
  const bool has_only_changes_;
  // From an index in the job to one in `model_`, for those that it has.
  absl::flat_hash_map<int, int> tensor_places_;
  absl::flat_hash_map<int, int> table_places_;
  // Where each table's entries start in `stores_`, and where the last one's end.
  std::vector<int> first_stores_;
  std::vector<Tensor> tensors_;
  std::vector<Store> stores_;
  int64_t known_bytes_ = 0;
  int64_t whole_bytes_ = 0;

  // Notified when the writer takes a piece, which it does after it has freed the last.
  Signal writer_moved_;
  // Taken before the locks of the model.
  mutable absl::Mutex mu_;
  // By tensor. Blocks are taken in order, by whoever comes first.
  std::vector<int64_t> blocks_taken_ ABSL_GUARDED_BY(mu_);
  std::deque<Copy> copies_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> has_all_from_memory_ = false;
  // Abort does not wait for the lock, which is held while a piece is copied.
  std::atomic<bool> ended_ = false;
};

}  // namespace paramd::server
