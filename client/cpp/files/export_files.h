#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/files/export_form.h"
#include "common/base/file_system.h"
#include "common/form/job_layout.h"
#include "common/form/safetensors.h"
#include "paramd/client.h"
#include "paramd/v1/data.pb.h"

namespace paramd::client {

// Writes pieces of weights, in whatever order they come, into safetensors files. None of the files
// appears unless all are whole. Not thread-safe.
class ExportFiles {
 public:
  // What the files will hold.
  struct Contents {
    const JobLayout& layout;
    std::vector<std::string> tensors;
    // A count for each table.
    std::vector<int64_t> rows;
    int64_t step = 0;
    // These three are as in Exported.
    std::string cursor = {};
    std::string since = {};
    Reset reset = Reset::kNone;
    // With `since`, a count for each table.
    std::vector<int64_t> deleted = {};
  };

  static absl::StatusOr<ExportFiles> Begin(const Path& path, const Contents& contents,
                                           const ExportOptions& options, WeightType type);

  // Its weights are in float32.
  absl::Status Take(const v1::Chunk& chunk);
  absl::Status TakeDeleted(const v1::Rows& rows);
  absl::StatusOr<Exported> Finish();

 private:
  // An array of one of the files.
  struct Place {
    size_t file = 0;
    std::string key;
  };

  struct Tensor {
    Place place;
    bool is_narrowed = false;
  };

  // One array of a List. Its shape is that of one entry.
  struct Column {
    const char* suffix;
    safetensors::Array entry;
  };

  // Arrays with an entry for each id. They are cut into parts that fit in a file.
  struct List {
    struct Part {
      std::vector<Place> columns;
      int64_t size = 0;
      int64_t filled = 0;
    };

    // For each column.
    std::vector<int64_t> entry_bytes;
    std::vector<Part> parts;
    size_t next_part = 0;
  };

  struct Table {
    int64_t dim = 0;
    List rows = {};
    List deleted = {};
  };

  ExportFiles(Path main_file, const ExportOptions& options, WeightType type)
      : main_file_(std::move(main_file)), options_(options), type_(type), headers_(1) {}

  absl::Status Plan(const Contents& contents);
  absl::Status PlanTensor(const v1::TensorSpec& spec);
  std::vector<Column> ColumnsOfRows(int64_t dim) const;
  absl::StatusOr<List> PlanList(const std::string& table, const std::vector<Column>& columns,
                                int64_t size);
  // Starts another file if the last has too little room left.
  void MakeRoom(int64_t bytes);
  absl::StatusOr<Place> Add(const std::string& key, safetensors::Array array);
  absl::Status CreateFiles();
  absl::Status Write(const Place& place, int64_t offset, const void* data, int64_t bytes);
  absl::Status TakePiece(const v1::Tensor& piece);
  absl::Status TakeRows(const v1::Rows& rows);
  absl::Status Append(const std::string& table, const std::vector<std::string_view>& columns,
                      List& list);

  Path main_file_;
  const ExportOptions& options_;
  const WeightType type_;
  Exported result_;
  std::vector<safetensors::Header> headers_;
  int64_t last_file_bytes_ = 0;
  // The file of each key.
  std::map<std::string, size_t> keys_;
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, Table> tables_;

  std::vector<Path> paths_;
  std::vector<AtomicFile> drafts_;
  int64_t total_bytes_ = 0;
  int64_t written_bytes_ = 0;
};

}  // namespace paramd::client
