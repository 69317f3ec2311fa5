#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/files/weight_files.h"
#include "common/form/config_reader.h"
#include "paramd/client.h"
#include "paramd/v1/job.pb.h"

namespace paramd::client {

// The initial values of a job, from safetensors files: an export, or any state dict. Not
// thread-safe.
class ImportedWeights {
 public:
  // The arguments are JobOptions::from_weights and JobOptions::weight_names.
  absl::Status Open(const Path& path, const std::map<std::string, std::string>& names = {});
  std::vector<StoredWeights> List() const;

  // Adds the files' tables to a job's configuration, and their tensors to `dense`, which then
  // borrows from this. A tensor that the configuration calls a table gives the rows 0, 1, ...
  absl::Status AddTo(ConfigMap& form, std::vector<NewTensor>& dense);
  // After AddTo. Reads the rows a batch at a time.
  absl::Status ForEachBatch(const std::function<absl::Status(const RowsIn&)>& take) const;
  // A warning for each table whose absent rows would read otherwise than in the exported job.
  std::vector<std::string> CompareInitialRows(const v1::JobSpec& spec) const;

 private:
  struct Stored {
    const File* file = nullptr;
    // With the shape that it has in a job.
    safetensors::Array array;
    const Dtype* type = nullptr;
  };

  struct TablePart {
    std::string table;
    std::optional<Stored> ids;
    Stored rows;
    // If the rows are codes in int8.
    std::optional<Stored> scales = std::nullopt;
  };

  absl::Status Take(WeightFile& file);
  absl::Status Rename(const std::map<std::string, std::string>& names);
  void PairIdsWithRows();
  static absl::Status ReadRows(const TablePart& part, int64_t first, std::span<float> values);
  absl::Status AddTable(const TablePart& part, ConfigMap& tables) const;
  absl::Status AddTensor(const std::string& name, const Stored& stored,
                         std::vector<NewTensor>& dense);
  // `buffer` takes the array's values, and its type too unless it `is_declared` with one that
  // holds them.
  absl::Status ReadBuffer(const Stored& stored, bool is_declared, NewTensor& buffer);
  // Null unless the files record the table's `init`.
  const v1::TableSpec* Recorded(const std::string& table) const;

  std::deque<WeightFile> files_;
  // The arrays that are not part of a table.
  std::map<std::string, Stored> arrays_;
  std::set<std::string> buffers_;
  // What an export says of its seed and tables.
  v1::JobSpec recorded_;
  std::vector<TablePart> parts_;
  std::deque<std::vector<float>> values_;
  std::deque<std::vector<std::byte>> buffer_bytes_;
};

}  // namespace paramd::client
