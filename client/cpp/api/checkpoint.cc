#include "paramd/checkpoint.h"

#include <utility>

#include "client/cpp/data/state_reads.h"
#include "client/cpp/data/stored_reads.h"
#include "client/cpp/data/stored_scan.h"
#include "client/cpp/data/table_init.h"
#include "common/base/status.h"

namespace paramd {

const CheckpointInfo& CheckpointReader::info() const { return job_->info; }
std::vector<std::string> CheckpointReader::TensorNames() const { return job_->tensor_names; }

absl::StatusOr<Shape> CheckpointReader::TensorShape(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int tensor, job_->layout.FindTensor(name));
  const std::span<const int64_t> shape = ShapeOf(job_->layout.spec().tensors(tensor));
  return Shape(shape.begin(), shape.end());
}

absl::StatusOr<std::string> CheckpointReader::TensorDtype(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int tensor, job_->layout.FindTensor(name));
  return DtypeOf(job_->layout.spec().tensors(tensor)).name;
}

absl::StatusOr<int64_t> CheckpointReader::TableDim(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int table, job_->layout.FindTable(name));
  return job_->layout.spec().tables(table).dim();
}

absl::Status CheckpointReader::Pull(const std::vector<DenseOut>& out, ReadOptions options) const {
  return client::Pull(*job_, out, options);
}

absl::Status CheckpointReader::Lookup(const std::vector<RowsOut>& out, ReadOptions options) const {
  return client::Lookup(*job_, out, options);
}

RowScanner CheckpointReader::ScanRows(const std::string& table, ReadOptions options) const {
  v1::ReadCheckpointRequest request;
  request.add_tables(table);
  request.set_average(options.average);
  const auto scan = std::make_shared<client::StoredScan>(job_, std::move(request));
  return RowScanner([scan] { return scan->NextRows(); });
}

absl::StatusOr<OptimizerState> CheckpointReader::ReadOptimizerState(
    const client::OptionalNames& names) const {
  return client::ReadOptimizerState(*job_, names);
}

absl::StatusOr<std::string> CheckpointReader::Initializer(const std::string& table) const {
  return client::InitOfTable(job_->layout, table);
}

}  // namespace paramd
