#pragma once

#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/job_layout.h"
#include "paramd/types.h"

// Checks a caller's arrays against the layout, and finds the shards that they belong to.
namespace paramd::client {

template <class Arrays>
void CollectNames(const Arrays& arrays, std::vector<const std::string*>& to) {
  for (const auto& array : arrays) {
    if constexpr (requires { array.table; }) {
      to.push_back(&array.table);
    } else {
      to.push_back(&array.name);
    }
  }
}

template <class... Lists>
std::vector<const std::string*> NamesIn(const Lists&... lists) {
  std::vector<const std::string*> names;
  (CollectNames(lists, names), ...);
  return names;
}

template <class Array>
absl::StatusOr<const BlockMap*> RouteDense(const JobLayout& layout, const Array& span) {
  PARAMD_ASSIGN_OR_RETURN(const int tensor, layout.FindTensor(span.name));
  if (span.shape) PARAMD_RETURN_IF_ERROR(layout.CheckShape(tensor, *span.shape));
  const BlockMap& blocks = layout.blocks(tensor);
  if (std::ssize(span.values) != blocks.elements()) {
    return Invalid("tensor %s has shape %s, but the array given has %s", Quote(span.name),
                   FormatShape(ShapeOf(layout.spec().tensors(tensor))),
                   Count(std::ssize(span.values), "element"));
  }
  return &blocks;
}

struct RowRoute {
  size_t dim = 0;
  // By shard: positions in the list of ids, in their order.
  std::vector<std::vector<size_t>> positions;
};

inline RowRoute RouteIds(std::span<const int64_t> ids, size_t dim, int shards) {
  RowRoute route{dim, std::vector<std::vector<size_t>>(shards)};
  if (shards == 1) {
    route.positions[0].resize(ids.size());
    std::iota(route.positions[0].begin(), route.positions[0].end(), 0);
    return route;
  }
  for (std::vector<size_t>& list : route.positions) list.reserve(ids.size() / shards);
  for (size_t i = 0; i < ids.size(); ++i) route.positions[ShardOfRow(ids[i], shards)].push_back(i);
  return route;
}

template <class Array>
absl::StatusOr<RowRoute> RouteRows(const JobLayout& layout, const Array& span,
                                   bool ids_only = false) {
  PARAMD_ASSIGN_OR_RETURN(const int table, layout.FindTable(span.table));
  const size_t dim = ids_only ? 0 : static_cast<size_t>(layout.spec().tables(table).dim());
  if (span.values.size() != span.ids.size() * dim) {
    return Invalid("table %s has rows of width %d, so %s need %d values, but the array has %d",
                   Quote(span.table), dim, Count(std::ssize(span.ids), "id"), span.ids.size() * dim,
                   span.values.size());
  }
  return RouteIds(span.ids, dim, layout.shard_count());
}

// As those of a lone shard are. They must ascend, and there must be some.
inline bool IsOneRun(std::span<const size_t> positions) {
  return positions.back() - positions.front() + 1 == positions.size();
}

// Calls visit(first, count) for each run of consecutive positions.
template <class Visit>
void ForEachRun(std::span<const size_t> positions, const Visit& visit) {
  if (!positions.empty() && IsOneRun(positions)) return visit(positions.front(), positions.size());
  for (size_t at = 0, count = 0; at < positions.size(); at += count) {
    count = 1;
    while (at + count < positions.size() && positions[at + count] == positions[at] + count) ++count;
    visit(positions[at], count);
  }
}

inline void GatherIds(std::span<const int64_t> ids, std::span<const size_t> positions,
                      std::string& to) {
  to.resize(positions.size() * sizeof(int64_t));
  char* next = to.data();
  ForEachRun(positions, [&](size_t first, size_t count) {
    std::memcpy(next, &ids[first], count * sizeof(int64_t));
    next += count * sizeof(int64_t);
  });
}

}  // namespace paramd::client
