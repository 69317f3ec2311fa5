#include "server/serving/served_step.h"

#include <algorithm>

#include "common/base/status.h"
#include "server/shard/reads.h"

namespace paramd::server {

absl::Status ServedStep::Lookup(int table, std::span<const int64_t> ids, ElementType type, char* to,
                                bool keeps) const {
  const RowTable& base = *model->tables[table];
  PARAMD_RETURN_IF_ERROR(base.Lookup(ids, /*average=*/false, type, to, keeps).status());
  const size_t dim = base.dim();
  std::vector<float> initial;
  for (const std::shared_ptr<const Delta>& delta : deltas) {
    const auto& rows = delta->Of(table).rows();
    for (size_t i = 0; i < ids.size() && !rows.empty(); ++i) {
      const auto found = rows.find(ids[i]);
      if (found == rows.end()) continue;
      const float* row = found->second;
      if (row == nullptr) {
        initial.resize(dim);
        base.initializer()->Fill(ids[i], initial);
        row = initial.data();
      }
      EncodeElements({row, dim}, type, to + i * dim * ElementBytes(type));
    }
  }
  return absl::OkStatus();
}

bool ServedStep::may_use_disk() const {
  return std::ranges::any_of(model->tables, &RowTable::may_use_disk);
}

v1::Cursor ServedStep::cursor() const {
  v1::Cursor cursor;
  cursor.set_job_id(job_id);
  return cursor;
}

void ServedStep::Describe(const v1::DescribeJobRequest& request,
                          v1::DescribeJobResponse& response) const {
  *response.mutable_cursor() = cursor();
  *response.mutable_rates() = rates;
  DescribeModel(request, *model, response);
}

}  // namespace paramd::server
