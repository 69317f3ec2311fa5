#pragma once

#include <algorithm>

#include "paramd/v1/service.pb.h"

namespace paramd::server {

// Adds what another shard holds of a job.
inline void AddHoldings(const v1::DescribeJobResponse& share, v1::DescribeJobResponse& job) {
  const auto add = [](const auto& holdings, auto& totals) {
    // A shard may be a revision ahead or behind, so the lists can differ in length.
    for (int i = 0; i < std::min(holdings.size(), totals.size()); ++i) {
      v1::Holding& total = totals[i];
      total.set_parameters(total.parameters() + holdings[i].parameters());
      total.set_memory_bytes(total.memory_bytes() + holdings[i].memory_bytes());
      total.set_candidates(total.candidates() + holdings[i].candidates());
      total.set_evicted_rows(total.evicted_rows() + holdings[i].evicted_rows());
      total.set_disk_rows(total.disk_rows() + holdings[i].disk_rows());
      total.set_disk_reads(total.disk_reads() + holdings[i].disk_reads());
    }
  };
  add(share.tensors(), *job.mutable_tensors());
  add(share.tables(), *job.mutable_tables());
}

}  // namespace paramd::server
