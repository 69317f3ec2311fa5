#include "paramd/state.h"

#include "client/cpp/data/table_init.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/form/row_initializer.h"

namespace paramd {

absl::Status InitialRows(const std::string& init, int64_t dim, std::span<const int64_t> ids,
                         std::span<float> rows) {
  v1::TableSpec table;
  PARAMD_ASSIGN_OR_RETURN(*table.mutable_init(), client::ParseInit(init));
  if (!table.init().has_key() && !table.init().has_zeros()) {
    return Invalid("the init needs its 'key', which a job or a checkpoint gives");
  }
  if (dim < 1 || dim > kMaxDim || rows.size() != ids.size() * dim) {
    return Invalid("'dim' must be in [1, %d], with so many values for each id", kMaxDim);
  }
  const RowInitializer initializer(table, 0);
  for (size_t i = 0; i < ids.size(); ++i) initializer.Fill(ids[i], rows.subspan(i * dim, dim));
  return absl::OkStatus();
}

absl::StatusOr<std::string> CompleteInit(const std::string& init) {
  PARAMD_ASSIGN_OR_RETURN(const v1::Initializer parsed, client::ParseInit(init));
  return client::InitToJson(parsed);
}

}  // namespace paramd
