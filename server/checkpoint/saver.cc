#include "server/checkpoint/saver.h"

#include <memory>
#include <utility>

#include "common/base/text.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/data_folder.h"

namespace paramd::server {
namespace {

Task<absl::StatusOr<v1::CheckpointFile>> SaveToFolder(const peer::Record& record,
                                                      Snapshot& snapshot,
                                                      const ShardResources& resources,
                                                      BulkWork& work) {
  const DataFolder& data = *resources.folder;
  const Path folder = data.CheckpointFolder(record.job(), record.save().checkpoint());
  // The leader may have given it up already. Marked again, it is cleared away later.
  if (resources.is_on_leader && !data.files().Exists(folder)) {
    PARAMD_CO_RETURN_IF_ERROR(Catalog(data, record.job()).Begin(record.save().checkpoint()));
  }
  PARAMD_CO_RETURN_IF_ERROR(data.Make(folder));
  // Without the leader's mark `unfinished`, a file alone would look like a damaged checkpoint.
  PARAMD_CO_RETURN_IF_ERROR(data.files().SyncFolder(folder));
  const Path path = ShardFilePath(folder, resources.partition, resources.partition_count);
  PARAMD_CO_ASSIGN_OR_RETURN(AtomicFile whole, AtomicFile::Begin(data.files(), path));
  PARAMD_CO_ASSIGN_OR_RETURN(v1::CheckpointFile written,
                             co_await snapshot.Write(whole.file(), work));
  PARAMD_CO_RETURN_IF_ERROR(whole.Publish());
  co_return written;
}

Task<absl::StatusOr<v1::CheckpointFile>> SaveTemporary(const std::string& id, Snapshot& snapshot,
                                                       const ShardResources& resources,
                                                       CheckpointReads& reads, BulkWork& work) {
  CheckpointReads::Temporary temporary;
  if (const DataFolder* const data = resources.folder; data != nullptr) {
    PARAMD_CO_ASSIGN_OR_RETURN(temporary.file, data->files().Temporary(data->root()));
  } else {
    temporary.memory = co_await reads.ReserveTemporary(snapshot.model_bytes(), work.call());
    if (!temporary.memory) {
      co_return Exhausted("a copy of the job takes %s, which the memory limit of %s cannot spare",
                          FormatBytes(snapshot.model_bytes()),
                          FormatBytes(resources.memory.limit_bytes()));
    }
    PARAMD_CO_ASSIGN_OR_RETURN(File in_memory, File::Temporary(std::nullopt));
    temporary.file = std::make_unique<File>(std::move(in_memory));
  }
  PARAMD_CO_ASSIGN_OR_RETURN(v1::CheckpointFile written,
                             co_await snapshot.Write(*temporary.file, work));
  reads.KeepTemporary(id, std::move(temporary));
  co_return written;
}

}  // namespace

Task<absl::StatusOr<v1::CheckpointFile>> SaveSnapshot(const peer::Record& record,
                                                      Snapshot& snapshot,
                                                      const ShardResources& resources,
                                                      CheckpointReads& reads, const Call& call) {
  BulkWork work(call);
  if (!record.save().temporary())
    co_return co_await SaveToFolder(record, snapshot, resources, work);
  co_return co_await SaveTemporary(record.save().checkpoint(), snapshot, resources, reads, work);
}

}  // namespace paramd::server
