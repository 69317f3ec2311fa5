#include "server/checkpoint/saver.h"

#include <memory>
#include <utility>

#include "server/checkpoint/catalog.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/shard_file.h"
#include "server/checkpoint/shard_file_writer.h"

namespace paramd::server {
namespace {

// A load opens and checks each of them.
constexpr int kBasesBeforeCompaction = 16;

// Null unless the shard can tell what has changed since the cursor.
std::shared_ptr<Snapshot> SnapshotSince(const std::string& text, const ChangeCursor& present,
                                        const std::shared_ptr<const Model>& model,
                                        const ShardResources& resources,
                                        Snapshot::Options options) {
  const absl::StatusOr<ChangeCursor> since = ChangeCursor::Parse(text);
  if (!since.ok() || since->job_id != present.job_id || since->position > present.position ||
      !Snapshot::CanTellChanges(*model, *since, options.view)) {
    return nullptr;
  }
  options.since = &*since;
  return std::make_shared<Snapshot>(model, resources, options);
}

// Counts through the bases of this shard's file, and then comes the file itself.
Path PathOfLink(const v1::Checkpoint& checkpoint, int link, const ShardResources& resources) {
  const Path folder = resources.folder->CheckpointFolder(checkpoint.job(), checkpoint.id());
  return link < checkpoint.files(resources.partition).bases_size()
             ? BaseFilePath(folder, resources.partition, resources.partition_count, link)
             : ShardFilePath(folder, resources.partition, resources.partition_count);
}

// Null unless it is worth while to build on the base.
std::shared_ptr<Snapshot> SnapshotOnBase(const v1::Checkpoint& base, const ChangeCursor& present,
                                         const std::shared_ptr<const Model>& model,
                                         const ShardResources& resources) {
  if (base.files_size() != resources.partition_count || !resources.folder->can_link() ||
      base.files(resources.partition).bases_size() >= kMaxBases) {
    return nullptr;
  }
  if (resources.folder->TakeDamagedFiles(base.job())) return nullptr;
  // Reading them would take as long as a whole checkpoint, but somebody may have removed one.
  const v1::CheckpointFile& last = base.files(resources.partition);
  for (int i = 0; i <= last.bases_size(); ++i) {
    const auto file = resources.folder->files().Stat(PathOfLink(base, i, resources));
    if (!file.ok() || file->bytes != (i < last.bases_size() ? last.bases(i) : last).bytes())
      return nullptr;
  }
  std::shared_ptr<Snapshot> changes =
      SnapshotSince(base.change_cursor(), present, model, resources, {.has_journals = true});
  if (changes == nullptr) return nullptr;
  const int64_t saved = changes->whole_bytes() - changes->known_bytes();
  return saved >= std::max(changes->known_bytes(), resources.least_saving_bytes) ? changes
                                                                                 : nullptr;
}

// Hard links make the folder complete in itself, so any other can be removed.
absl::Status LinkBases(const v1::Checkpoint& base, const Path& folder,
                       const ShardResources& resources, v1::CheckpointFile& written) {
  const int shard = resources.partition;
  const int shards = resources.partition_count;

  const v1::CheckpointFile& last = base.files(shard);
  *written.mutable_bases() = last.bases();
  written.add_bases()->set_bytes(last.bytes());
  written.mutable_bases()->rbegin()->set_xxh64(last.xxh64());
  written.set_base_id(last.bases().empty() ? base.id() : last.base_id());
  for (int i = 0; i < written.bases_size(); ++i) {
    PARAMD_RETURN_IF_ERROR(resources.folder->files().Link(PathOfLink(base, i, resources),
                                                          BaseFilePath(folder, shard, shards, i)));
  }
  return absl::OkStatus();
}

bool WantsCompaction(const v1::CheckpointFile& file, bool has_long_log) {
  if (file.bases().empty()) return false;
  int64_t changes = file.bytes();
  for (int i = 1; i < file.bases_size(); ++i) changes += file.bases(i).bytes();
  return has_long_log || file.bases_size() >= kBasesBeforeCompaction ||
         2 * changes >= file.bases(0).bytes();
}

Task<absl::Status> SaveToFolder(const peer::Record& record, const PendingSave& save,
                                const ShardResources& resources, peer::Verdict& verdict,
                                BulkWork& work) {
  const DataFolder& data = *resources.folder;
  const Path folder = data.CheckpointFolder(record.job(), record.save().checkpoint());
  PARAMD_CO_RETURN_IF_ERROR(
      Catalog(data, record.job()).PrepareForFiles(record.save().checkpoint()));
  const Path path = ShardFilePath(folder, resources.partition, resources.partition_count);
  PARAMD_CO_ASSIGN_OR_RETURN(AtomicFile whole, AtomicFile::Begin(data.files(), path));
  v1::CheckpointFile& written = *verdict.mutable_file();
  PARAMD_CO_ASSIGN_OR_RETURN(
      written, co_await WriteShardFile(*save.snapshot, whole.file(), resources, work));
  if (save.snapshot->has_only_changes()) {
    PARAMD_CO_RETURN_IF_ERROR(LinkBases(record.save().base(), folder, resources, written));
  }
  verdict.set_wants_compaction(WantsCompaction(written, save.has_long_log));
  co_return whole.Publish();
}

void ListChanges(const Snapshot& snapshot, const PieceSpool& spool,
                 v1::OpenChangesResponse& changes) {
  for (int i = 0; i < std::ssize(snapshot.tensors()); ++i) {
    if (snapshot.tensors()[i].is_included) changes.add_tensors(i);
  }
  changes.mutable_rows()->Add(spool.rows().begin(), spool.rows().end());
  changes.mutable_deleted()->Add(spool.deleted().begin(), spool.deleted().end());
}

Task<absl::Status> SaveTemporary(const peer::Save& request, Snapshot& snapshot,
                                 const ShardResources& resources, Temporaries& temporaries,
                                 peer::Verdict& verdict, BulkWork& work) {
  const bool prefers_memory = snapshot.has_only_changes() && snapshot.CountRows();
  PARAMD_CO_ASSIGN_OR_RETURN(
      Temporaries::Temporary temporary,
      co_await temporaries.Make(snapshot.known_bytes(), prefers_memory, work.call()));
  if (request.has_changes()) {
    PieceSpool spool(std::move(temporary.file));
    PARAMD_CO_RETURN_IF_ERROR(co_await spool.Fill(snapshot, work));
    ListChanges(snapshot, spool, *verdict.mutable_changes());
    temporary.changes.emplace(
        Temporaries::Changes{std::move(spool), snapshot.model().layout, request.changes()});
  } else {
    if (temporary.file == nullptr) {
      PARAMD_CO_ASSIGN_OR_RETURN(File in_memory, File::Temporary(std::nullopt));
      temporary.file = std::make_unique<File>(std::move(in_memory));
    }
    PARAMD_CO_ASSIGN_OR_RETURN(*verdict.mutable_file(),
                               co_await WriteShardFile(snapshot, *temporary.file, resources, work));
  }
  temporaries.Keep(request.checkpoint(), std::move(temporary));
  co_return absl::OkStatus();
}

}  // namespace

PendingSave BeginSave(const peer::Record& record, const std::shared_ptr<const Model>& model,
                      const ShardResources& resources, bool is_standby) {
  const peer::Save& request = record.save();
  PendingSave save{.cursor = {record.job_id(), record.position(), model->clock_origin}};
  save.is_standby = is_standby;
  for (const std::shared_ptr<RowTable>& table : model->tables) {
    table->StartJournals();
    save.cursor.clocks.push_back(table->clock());
  }
  // Its journals run, so that the cursor still holds if it takes over.
  if (is_standby) return save;
  Snapshot::Options options{.only = request.has_only() ? &request.only() : nullptr,
                            .has_journals = !request.temporary()};
  if (request.has_changes())
    options.view = request.changes().average() ? RowView::kAverage : RowView::kWeights;
  if (const std::string& since = request.changes().since(); !since.empty()) {
    save.snapshot = SnapshotSince(since, save.cursor, model, resources, options);
    return save;
  }
  if (request.has_base())
    save.snapshot = SnapshotOnBase(request.base(), save.cursor, model, resources);
  if (save.snapshot == nullptr)
    save.snapshot = std::make_shared<Snapshot>(model, resources, options);
  return save;
}

Task<absl::StatusOr<peer::Verdict>> FinishSave(const peer::Record& record, const PendingSave& save,
                                               const ShardResources& resources,
                                               Temporaries& temporaries, const Call& call) {
  if (save.is_standby) co_return peer::Verdict();
  if (save.snapshot == nullptr) co_return absl::OutOfRangeError("the cursor is too old");
  const peer::Save& request = record.save();
  peer::Verdict verdict;
  verdict.set_change_cursor(save.cursor.ToText());
  BulkWork work(request.temporary() ? call.Unless(temporaries.WhileExpected(request.checkpoint()))
                                    : call);
  Task<absl::Status> writing =
      request.temporary()
          ? SaveTemporary(request, *save.snapshot, resources, temporaries, verdict, work)
          : SaveToFolder(record, save, resources, verdict, work);
  PARAMD_CO_RETURN_IF_ERROR(co_await writing);
  co_return verdict;
}

}  // namespace paramd::server
