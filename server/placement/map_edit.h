#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "common/form/partition_map.h"

namespace paramd::server {

// One change of a map, in the making. Pointers and references last until the next call that adds or
// removes. Not thread-safe.
class MapEdit {
 public:
  using CopyTest = absl::FunctionRef<bool(const v1::PartitionCopy&)>;

  MapEdit(const v1::PartitionMap& before, absl::Time now)
      : before_(before), map_(before), now_(now) {}

  v1::PartitionMap& map() { return map_; }
  absl::Time now() const { return now_; }
  v1::ClusterNode& NodeOf(uint64_t id) { return const_cast<v1::ClusterNode&>(*FindNode(map_, id)); }
  // Null if there is none.
  v1::PartitionCopy* CopyOn(int partition, uint64_t node) {
    return const_cast<v1::PartitionCopy*>(FindCopy(map_, partition, node));
  }
  // In the order of their addresses, in which host-9 comes before host-10.
  std::vector<v1::ClusterNode*> Nodes(absl::FunctionRef<bool(const v1::ClusterNode&)> test);
  // Whether the partition has a copy that is in sync and passes the test.
  bool HasInSync(int partition, CopyTest test) const;

  void Note(const std::string& event, bool is_failover = false);
  // It has yet to catch up.
  void AddCopy(int partition, uint64_t node);
  // These two need another copy that is in sync. After the first, the copy has to catch up again.
  void Demote(int partition, uint64_t node);
  void RemoveCopy(int partition, uint64_t node);
  void MakePrimary(int partition, uint64_t node);

  // The next version, or nothing if nothing has changed.
  std::optional<v1::PartitionMap> Finish();

 private:
  const v1::PartitionMap& before_;
  v1::PartitionMap map_;
  const absl::Time now_;
};

}  // namespace paramd::server
