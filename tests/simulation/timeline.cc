#include "tests/simulation/timeline.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/wire/chunk_codec.h"

namespace paramd::server::simulation {
namespace {

std::string DescribeSteps(int64_t earliest, int64_t latest) {
  if (earliest == PushTimeline::kNever) return "never applied";
  if (latest == PushTimeline::kNever) return absl::StrCat("not applied by step ", earliest - 1);
  return absl::StrCat(earliest == latest ? "applied in step " : "applied by step ", latest);
}

}  // namespace

PushTimeline PushTimeline::BranchAt(int64_t step) const {
  PushTimeline branch = *this;
  for (Fact& fact : branch.facts_) {
    if (fact.latest > step) fact = {.earliest = std::min(fact.earliest, step + 1)};
  }
  branch.ranks_by_step_.erase(branch.ranks_by_step_.upper_bound(step), branch.ranks_by_step_.end());
  return branch;
}

absl::Status PushTimeline::Narrow(int push, int64_t earliest, int64_t latest,
                                  std::string_view promise) {
  Fact& fact = facts_[push];
  if (earliest > fact.latest || latest < fact.earliest) {
    return Broken(promise, "push %d of %s was %s, and now is %s", push, job_->name,
                  DescribeSteps(fact.earliest, fact.latest), DescribeSteps(earliest, latest));
  }
  fact.earliest = std::max(fact.earliest, earliest);
  fact.latest = std::min(fact.latest, latest);
  return absl::OkStatus();
}

bool PushTimeline::HasPlace(int push, int place) const {
  return push < std::ssize(*pushes_) && (*pushes_)[push].job_id == job_id_ &&
         (*pushes_)[push].places[place];
}

absl::Status PushTimeline::CheckValue(int push, int place, float value, std::string_view promise) {
  if (!HasPlace(push, place)) {
    return Broken(promise, "place %d of %s has push %d, which was not sent there", place,
                  job_->name, push);
  }
  float& known = facts_[push].value;
  if (known == 0) known = value;
  if (known == value) return absl::OkStatus();
  return Broken(promise, "push %d of %s has moved a weight by %g, and now that of place %d by %g",
                push, job_->name, known, place, value);
}

absl::Status PushTimeline::AddState(const v1::Chunk& weights, int64_t step,
                                    std::string_view promise) {
  const auto add_place = [&](int place, std::span<const float> elements) {
    for (int push = 0; push < std::ssize(elements); ++push) {
      if (elements[push] != 0) {
        PARAMD_RETURN_IF_ERROR(CheckValue(push, place, elements[push], promise));
        PARAMD_RETURN_IF_ERROR(Narrow(push, 1, step, promise));
      } else if (HasPlace(push, place)) {
        PARAMD_RETURN_IF_ERROR(Narrow(push, step + 1, kNever, promise));
      }
    }
    return absl::OkStatus();
  };
  PARAMD_RETURN_IF_ERROR(VisitPlaces(*job_, weights, add_place));
  for (const v1::Rows& rows : weights.sparse()) {
    if (rows.table() == kEvictingTable) PARAMD_RETURN_IF_ERROR(CheckEvictions(rows, step, promise));
  }
  return absl::OkStatus();
}

absl::Status PushTimeline::CheckEvictions(const v1::Rows& rows, int64_t step,
                                          std::string_view promise) {
  const int64_t first_kept = step - kMaxIdleSteps + 1;
  for (int64_t i = 0; i * sizeof(float) < rows.data().size(); ++i) {
    const auto push = static_cast<int>(IdAt(rows.ids(), i));
    float value = 0;
    std::memcpy(&value, &rows.data()[i * sizeof(float)], sizeof(float));
    if (value != 0) {
      PARAMD_RETURN_IF_ERROR(Narrow(push, first_kept, step, promise));
    } else if (facts_[push].earliest >= first_kept) {
      PARAMD_RETURN_IF_ERROR(Narrow(push, step + 1, kNever, promise));
    }
  }
  return absl::OkStatus();
}

absl::Status PushTimeline::AddRead(const v1::Chunk& weights, int64_t step) {
  return VisitPlaces(*job_, weights, [&](int place, std::span<const float> elements) {
    for (int push = 0; push < std::ssize(elements); ++push) {
      if (elements[push] == 0 && HasPlace(push, place)) {
        PARAMD_RETURN_IF_ERROR(Narrow(push, step + 1, kNever, kReadsMakeSense));
      } else if (elements[push] != 0 && facts_[push].latest <= step) {
        PARAMD_RETURN_IF_ERROR(CheckValue(push, place, elements[push], kReadsMakeSense));
      }
    }
    return absl::OkStatus();
  });
}

absl::Status PushTimeline::CheckBookmark(int rank, std::optional<int> push, int64_t step) const {
  // That of a push in the open step counts too, since it will be applied.
  if (push && (*push >= std::ssize(*pushes_) || (*pushes_)[*push].rank != rank ||
               (*pushes_)[*push].job_id != job_id_)) {
    return Broken(kLossesAreTold, "rank %d of %s got another's bookmark", rank, job_->name);
  }
  for (int other = 0; other < std::ssize(*pushes_); ++other) {
    const Fact& fact = facts_[other];
    if (!fact.keeps_bookmark || fact.latest > step || (*pushes_)[other].rank != rank) continue;
    if (push && facts_[*push].latest >= fact.earliest) continue;
    return Broken(kLossesAreTold, "at step %d, rank %d of %s got a bookmark from before push %d",
                  step, rank, job_->name, other);
  }
  return absl::OkStatus();
}

absl::Status PushTimeline::CheckSteps() const {
  std::map<int64_t, std::vector<int>> pushes_by_step;
  // Up to here each step's pushes are known exactly.
  int64_t last_known = kNever;
  for (int push = 0; push < std::ssize(*pushes_); ++push) {
    const Fact& fact = facts_[push];
    if ((*pushes_)[push].job_id != job_id_) continue;
    if (fact.earliest == fact.latest && fact.value != 0) {
      pushes_by_step[fact.latest].push_back(push);
    } else {
      last_known = std::min(last_known, fact.earliest - 1);
    }
  }
  for (const auto& [step, pushes] : pushes_by_step) {
    if (step <= last_known) PARAMD_RETURN_IF_ERROR(CheckStep(step, pushes));
  }
  return absl::OkStatus();
}

absl::Status PushTimeline::CheckStep(int64_t step, const std::vector<int>& pushes) const {
  std::map<int, int> pushes_by_rank;
  int most_of_a_rank = 0;
  size_t ones = 0;
  for (const int push : pushes) {
    const int rank = job_->is_sync ? *(*pushes_)[push].rank : 0;
    most_of_a_rank = std::max(most_of_a_rank, ++pushes_by_rank[rank]);
    ones += (*pushes_)[push].places.count() + (job_->evicts ? 1 : 0);
  }
  const auto told = ranks_by_step_.find(step);
  if (most_of_a_rank != job_->accumulate ||
      (told != ranks_by_step_.end() && told->second != std::ssize(pushes_by_rank))) {
    return Broken(kAllOrNothingOnce, "step %d of %s is made of %d pushes of %d ranks", step,
                  job_->name, pushes.size(), pushes_by_rank.size());
  }
  double move = job_->accumulate / static_cast<double>(pushes.size());
  if (job_->clips) move = std::min(move, kClipNorm / std::sqrt(static_cast<double>(ones)));
  for (const int push : pushes) {
    constexpr double kRounding = 1e-5;
    if (std::abs(facts_[push].value + move) <= kRounding * move) continue;
    return Broken(kAllOrNothingOnce, "push %d of %s has moved its weights by %g, and not by %g",
                  push, job_->name, facts_[push].value, -move);
  }
  return absl::OkStatus();
}

}  // namespace paramd::server::simulation
