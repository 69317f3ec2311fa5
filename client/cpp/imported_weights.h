#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/types.h"
#include "proto/config_reader.h"
#include "proto/safetensors.h"

namespace paramd::client {

// The initial values of a job, from safetensors files: an export, or any state dict.
class ImportedWeights {
 public:
  // `path` is a file, an index of several, or a folder with either.
  absl::Status Open(const Path& path);

  // Adds the files' tables to a job's configuration, and their tensors to `dense`, which then
  // borrows from this. A tensor that the configuration calls a table gives the rows 0, 1, ...
  absl::Status AddTo(ConfigMap& form, std::vector<NewTensor>& dense);
  // After AddTo. Reads the rows a batch at a time.
  absl::Status ForEachBatch(const std::function<absl::Status(const RowsIn&)>& take) const;

 private:
  struct Stored {
    const File* file = nullptr;
    safetensors::Array array;
  };

  struct TablePart {
    std::string table;
    std::optional<Stored> ids;
    Stored rows;
  };

  absl::Status OpenFile(const Path& path);
  absl::Status OpenIndex(const Path& path);
  void FindTables(const ConfigMap& declared);
  absl::Status AddTensor(const std::string& name, const Stored& stored,
                         std::vector<NewTensor>& dense);

  std::deque<File> files_;
  // The arrays that are not part of a table.
  std::map<std::string, Stored> arrays_;
  std::set<std::string> buffers_;
  std::vector<TablePart> parts_;
  std::deque<std::vector<float>> values_;
};

}  // namespace paramd::client
