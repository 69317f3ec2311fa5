#include "tests/support/thread_worker.h"

#include <cstring>
#include <utility>

#include "common/wire/chunk_codec.h"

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

// Adds what every shard answers.
template <class Response>
absl::Status GatherAll(const ModelClient& client, std::string_view method,
                       const google::protobuf::Message& request, Values& values) {
  for (int shard = 0; shard < client.layout().shard_count(); ++shard) {
    Response response;
    PARAMD_RETURN_IF_ERROR(Block(client.Read(shard, method, request, response)));
    Gather(response.weights(), values);
  }
  return absl::OkStatus();
}

}  // namespace

v1::OpenJobRequest ThreadWorker::Request(
    const std::string& form, const std::map<std::string, std::vector<int64_t>>& shapes) {
  v1::OpenJobRequest request;
  request.set_job(kJob);
  *request.mutable_spec() = MakeSpec(form, shapes);
  return request;
}

absl::StatusOr<ThreadWorker> ThreadWorker::Open(ThreadCluster& cluster,
                                                const v1::OpenJobRequest& request) {
  ThreadWorker worker(cluster);
  PARAMD_RETURN_IF_ERROR(Block(worker.client_.Open(request)));
  return worker;
}

absl::StatusOr<v1::WriteResult> ThreadWorker::Write(const Values& values, v1::WriteHeader header) {
  PARAMD_ASSIGN_OR_RETURN(const ModelClient::Written written,
                          Block(client_.Write(values, std::move(header))));
  return written.result;
}

absl::StatusOr<Values> ThreadWorker::Read() {
  Values values;
  PARAMD_RETURN_IF_ERROR(GatherAll<v1::PullStreamResponse>(
      client_, "PullStream", client_.NewRequest<v1::PullStreamRequest>(), values));
  for (const v1::TableSpec& table : client_.layout().spec().tables()) {
    auto request = client_.NewRequest<v1::ScanRowsRequest>();
    request.set_table(table.name());
    PARAMD_RETURN_IF_ERROR(GatherAll<v1::ScanRowsResponse>(client_, "ScanRows", request, values));
  }
  return values;
}

absl::Status ThreadWorker::Ask(std::string_view method, const google::protobuf::Message& request,
                               google::protobuf::Message& response) {
  PARAMD_RETURN_IF_ERROR(Block(client_.Ask(method, request, response)));
  if (const auto* extended = dynamic_cast<const v1::ExtendJobResponse*>(&response)) {
    client_.LearnLayout(extended->layout());
    client_.Reach(extended->cursor());
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> ThreadWorker::Checkpoint(const std::string& tag) {
  auto request = client_.NewRequest<v1::CreateCheckpointRequest>();
  request.set_tag(tag);
  v1::CreateCheckpointResponse response;
  PARAMD_RETURN_IF_ERROR(Ask("CreateCheckpoint", request, response));
  return response.checkpoint();
}

absl::StatusOr<Values> ThreadWorker::Read(const v1::Checkpoint& checkpoint) {
  v1::ReadCheckpointRequest request;
  *request.mutable_checkpoint() = checkpoint;
  for (const auto& tensor : client_.layout().spec().tensors()) request.add_tensors(tensor.name());
  for (const auto& table : client_.layout().spec().tables()) request.add_tables(table.name());
  Values values;
  PARAMD_RETURN_IF_ERROR(
      GatherAll<v1::ReadCheckpointResponse>(client_, "ReadCheckpoint", request, values));
  return values;
}

}  // namespace paramd::server
