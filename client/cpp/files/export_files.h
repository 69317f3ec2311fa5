#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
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
  };

  static absl::StatusOr<ExportFiles> Begin(const Path& path, const Contents& contents,
                                           const ExportOptions& options);

  absl::Status Take(const v1::Chunk& chunk);
  absl::StatusOr<Exported> Finish();

 private:
  // An array of one of the files.
  struct Place {
    size_t file = 0;
    std::string key;
  };

  struct TablePart {
    Place ids;
    Place rows;
    int64_t filled = 0;
  };

  struct Table {
    int64_t dim = 0;
    std::vector<TablePart> parts;
    size_t next_part = 0;
  };

  ExportFiles(Path main_file, const ExportOptions& options)
      : main_file_(std::move(main_file)), options_(options), headers_(1) {}

  absl::Status Plan(const Contents& contents);
  absl::Status PlanTensor(const v1::TensorSpec& spec);
  absl::Status PlanTable(const v1::TableSpec& spec, int64_t rows);
  // Starts another file if the last has too little room left.
  void MakeRoom(int64_t bytes);
  absl::StatusOr<Place> Add(const std::string& key, safetensors::Array array);
  absl::Status CreateFiles(int64_t step);
  absl::Status Write(const Place& place, int64_t offset, const void* data, int64_t bytes);
  absl::Status TakeRows(const v1::Rows& rows);

  Path main_file_;
  const ExportOptions& options_;
  std::vector<safetensors::Header> headers_;
  int64_t last_file_bytes_ = 0;
  // The file of each key.
  std::map<std::string, size_t> keys_;
  std::map<std::string, Place> tensors_;
  std::map<std::string, Table> tables_;

  std::vector<Path> paths_;
  std::vector<AtomicFile> drafts_;
  int64_t total_bytes_ = 0;
  int64_t written_bytes_ = 0;
};

}  // namespace paramd::client
