#include "tests/support/thread_worker.h"

#include <cstring>
#include <deque>
#include <utility>

#include "proto/chunk_codec.h"
#include "proto/config_json.h"
#include "proto/hash.h"
#include "proto/job_form.h"
#include "proto/limits.h"
#include "server/order/write_session.h"

namespace paramd::server {
namespace {

void Gather(const v1::Chunk& chunk, Values& values) {
  for (const v1::Tensor& piece : chunk.dense()) {
    std::vector<float>& tensor = values.dense[piece.name()];
    tensor.resize(std::max(tensor.size(), piece.offset() + piece.data().size() / sizeof(float)));
    piece.data().copy(reinterpret_cast<char*>(tensor.data() + piece.offset()), std::string::npos);
  }
  for (const v1::Rows& piece : chunk.sparse()) {
    const size_t count = piece.ids().size() / sizeof(int64_t);
    for (size_t i = 0; i < count; ++i) {
      const size_t bytes = piece.data().size() / count;
      std::vector<float>& row = values.tables[piece.table()][IdAt(piece.ids(), i)];
      row.resize(bytes / sizeof(float));
      std::memcpy(row.data(), &piece.data()[i * bytes], bytes);
    }
  }
}

absl::Status ReadShard(Node& node, const v1::Cursor& cursor, const Call& call, Values& values) {
  PARAMD_ASSIGN_OR_RETURN(const auto job, node.shard().Find(ThreadWorker::kJob, cursor));
  PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view, job->AwaitApplied(cursor.position(), call));
  PARAMD_ASSIGN_OR_RETURN(WeightReader reader, WeightReader::Open({}, view.model));
  for (v1::Chunk chunk; !reader.done(); Gather(chunk, values)) {
    reader.Read(kChunkBytes, *chunk.mutable_dense());
  }
  for (const v1::TableSpec& table : view.model->layout.spec().tables()) {
    v1::ScanRowsRequest request;
    request.set_table(table.name());
    PARAMD_RETURN_IF_ERROR(ScanRows(request, view, [&](const v1::ScanRowsResponse& response) {
      Gather(response.weights(), values);
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

}  // namespace

void CutPart(const Values& values, const JobLayout& layout, int shard, v1::WriteHeader& header,
             v1::Chunk& chunk) {
  for (const auto& [name, elements] : values.dense) {
    header.add_tensors(name);
    const BlockMap& blocks = layout.blocks(layout.FindTensor(name).value());
    for (int64_t block = 0; block < blocks.LocalBlocks(shard); ++block) {
      v1::Tensor& piece = *chunk.add_dense();
      piece.set_name(name);
      piece.set_offset(blocks.GlobalOffset(shard, block * blocks.block_elements()));
      piece.set_data(&elements[piece.offset()], blocks.BlockSize(shard, block) * sizeof(float));
    }
  }
  for (const auto& [name, rows] : values.tables) {
    v1::Rows& piece = *chunk.add_sparse();
    piece.set_table(name);
    int64_t& count = (*header.mutable_row_counts())[name];
    for (const auto& [id, row] : rows) {
      if (ShardOfRow(id, layout.shard_count()) != shard) continue;
      ++count;
      piece.mutable_ids()->append(reinterpret_cast<const char*>(&id), sizeof(id));
      piece.mutable_data()->append(reinterpret_cast<const char*>(row.data()),
                                   row.size() * sizeof(float));
    }
  }
}

v1::OpenJobRequest ThreadWorker::Request(
    const std::string& form, const std::map<std::string, std::vector<int64_t>>& shapes) {
  v1::OpenJobRequest request;
  request.set_job(kJob);
  *request.mutable_spec() = ReadJobForm(ParseConfigJson(form).value()).value();
  for (const auto& [name, shape] : shapes) {
    v1::TensorSpec& tensor = *request.mutable_spec()->add_tensors();
    tensor.set_name(name);
    tensor.mutable_shape()->Add(shape.begin(), shape.end());
  }
  return request;
}

absl::StatusOr<ThreadWorker> ThreadWorker::Open(ThreadCluster& cluster,
                                                const v1::OpenJobRequest& request) {
  ThreadWorker worker(cluster);
  PARAMD_RETURN_IF_ERROR(cluster.Retry([&](const std::vector<Node*>& nodes, const Call& call) {
    return nodes[0]->coordinator()->OpenJob(request, call, worker.opened_);
  }));
  return worker;
}

absl::StatusOr<v1::WriteResult> ThreadWorker::Write(const Values& values, v1::WriteHeader header) {
  PARAMD_ASSIGN_OR_RETURN(v1::WriteResult result, Send(values, std::move(header), true));
  *opened_.mutable_cursor() = result.cursor();
  seen_.set_position(result.cursor().position());
  seen_.set_step(result.step());
  return result;
}

absl::Status ThreadWorker::Abandon(const Values& values) {
  return Send(values, {}, false).status();
}

absl::StatusOr<v1::WriteResult> ThreadWorker::Send(const Values& values, v1::WriteHeader header,
                                                   bool commits) {
  header.set_job(kJob);
  *header.mutable_cursor() = opened_.cursor();
  *header.mutable_seen() = seen_;
  header.mutable_id()->set_worker_id(opened_.worker_id());
  header.mutable_id()->set_sequence(++sequence_);
  v1::WriteResult result;
  PARAMD_RETURN_IF_ERROR(cluster_->Retry([&](const std::vector<Node*>& nodes, const Call& call) {
    PARAMD_ASSIGN_OR_RETURN(const auto sequencer,
                            nodes[0]->coordinator()->jobs().Find(kJob, header.cursor()));
    PARAMD_RETURN_IF_ERROR(sequencer->Renew(opened_.membership()));
    PARAMD_ASSIGN_OR_RETURN(const auto model, sequencer->job()->model());
    std::deque<WriteSession> sessions;
    v1::Commit commit;
    for (Node* node : nodes) {
      v1::WriteHeader own = header;
      v1::Chunk chunk;
      CutPart(values, model->layout, node->hello().shard(), own, chunk);
      WriteSession& session = sessions.emplace_back(node->shard(), node->coordinator());
      PARAMD_RETURN_IF_ERROR(session.Begin(std::move(own), call, nullptr));
      PARAMD_RETURN_IF_ERROR(session.Add(chunk.dense(), chunk.sparse(), call));
      PARAMD_ASSIGN_OR_RETURN(const v1::Receipt receipt, session.Stage());
      if (node != nodes[0]) *commit.add_receipts() = receipt;
    }
    if (!commits) return absl::OkStatus();
    PARAMD_RETURN_IF_ERROR(sessions[0].Commit(commit, call));
    // Shard 0's comes last, since it is the acknowledgement.
    for (auto session = sessions.rbegin(); session != sessions.rend(); ++session) {
      PARAMD_ASSIGN_OR_RETURN(result, session->AwaitResult(call));
    }
    return absl::OkStatus();
  }));
  return result;
}

absl::StatusOr<Values> ThreadWorker::Read() {
  Values values;
  PARAMD_RETURN_IF_ERROR(cluster_->Retry([&](const std::vector<Node*>& nodes, const Call& call) {
    values = {};
    for (Node* node : nodes)
      PARAMD_RETURN_IF_ERROR(ReadShard(*node, opened_.cursor(), call, values));
    return absl::OkStatus();
  }));
  return values;
}

absl::StatusOr<v1::Checkpoint> ThreadWorker::Checkpoint(const std::string& tag) {
  v1::Checkpoint checkpoint;
  PARAMD_RETURN_IF_ERROR(cluster_->Retry([&](const std::vector<Node*>& nodes, const Call& call) {
    Coordinator& coordinator = *nodes[0]->coordinator();
    PARAMD_ASSIGN_OR_RETURN(const auto sequencer, coordinator.jobs().Find(kJob, opened_.cursor()));
    PARAMD_ASSIGN_OR_RETURN(
        checkpoint, coordinator.checkpointer().Create(sequencer, Purpose::kUser, tag, call));
    return absl::OkStatus();
  }));
  return checkpoint;
}

absl::StatusOr<Values> ThreadWorker::Read(const v1::Checkpoint& checkpoint) {
  v1::ReadCheckpointRequest request;
  *request.mutable_checkpoint() = checkpoint;
  for (const auto& tensor : opened_.layout().spec().tensors()) request.add_tensors(tensor.name());
  for (const auto& table : opened_.layout().spec().tables()) request.add_tables(table.name());
  Values values;
  PARAMD_RETURN_IF_ERROR(cluster_->Retry([&](const std::vector<Node*>& nodes, const Call&) {
    for (Node* node : nodes) {
      PARAMD_RETURN_IF_ERROR(node->checkpoint_reads().Read(request, [&](const auto& response) {
        Gather(response.weights(), values);
        return absl::OkStatus();
      }));
    }
    return absl::OkStatus();
  }));
  return values;
}

}  // namespace paramd::server
