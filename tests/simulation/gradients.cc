#include "tests/simulation/gradients.h"

#include <array>
#include <cstring>

#include "common/wire/chunk_codec.h"
#include "server/config/placement.h"

namespace paramd::server::simulation {
namespace {

struct DensePlace {
  const char* tensor;
  int64_t offset;
};

constexpr std::array<DensePlace, kPlaceCount - kRows> kDensePlaces = {
    {{"a", 0}, {"b", 0}, {"c", 0}, {"a", kBlockElements}, {kAddedTensor, 0}}};
constexpr int kSecondBlock = 3;
constexpr int kAddedPlace = 4;
constexpr int kFirstRow = kDensePlaces.size();

// The element at `index` is `value` in each of the places.
Values OneHot(const JobPlan& job, Places places, int index, float value) {
  Values values;
  for (int place = 0; place < kPlaceCount; ++place) {
    if (!places[place]) continue;
    if (place >= kFirstRow) {
      std::vector<float>& row = values.tables[kTable][place - kFirstRow];
      row.resize(job.most_pushes());
      row[index] = value;
    } else {
      const DensePlace& dense = kDensePlaces[place];
      std::vector<float>& tensor = values.dense[dense.tensor];
      tensor.resize(dense.offset + job.most_pushes() + 1);
      tensor[dense.offset + index] = value;
    }
  }
  return values;
}

v1::Rows FirstIdsOn(const char* table, int64_t count, int shard, int shard_count) {
  v1::Rows rows;
  rows.set_table(table);
  for (int64_t id = 0; id < count; ++id) {
    if (ShardOfRow(id, shard_count) != shard) continue;
    rows.mutable_ids()->append(reinterpret_cast<const char*>(&id), sizeof(id));
  }
  return rows;
}

}  // namespace

Places DrawPlaces(const JobPlan& job, Random& random) {
  Places places;
  while (places.none()) {
    places = random.OneIn(3) ? ~Places() : Places(random.Next());
    places[kSecondBlock] = job.is_large && places[0];
    places[kAddedPlace] = false;
  }
  return places;
}

Values GradientOf(const JobPlan& job, int push, Places places, float value) {
  Values gradient = OneHot(job, places, push, value);
  if (job.evicts) gradient.tables[kEvictingTable][push] = {value};
  return gradient;
}

Values InitialValuesOf(const JobPlan& job) {
  Values values =
      OneHot(job, Places(0b111).set(kSecondBlock, job.is_large), job.most_pushes(), kMark);
  if (job.has_still_tensor) values.dense["still"].resize(4096);
  return values;
}

v1::JobSpec SpecOf(const JobPlan& job) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const auto& [name, values] : InitialValuesOf(job).dense) shapes[name] = {std::ssize(values)};
  return MakeSpec(job.Form(), shapes);
}

v1::TensorSpec AddedTensorOf(const JobPlan& job) {
  v1::TensorSpec tensor;
  tensor.set_name(kAddedTensor);
  tensor.add_shape(job.most_pushes() + 1);
  return tensor;
}

Values AddedValuesOf(const JobPlan& job) {
  return OneHot(job, Places().set(kAddedPlace), job.most_pushes(), kMark);
}

v1::Rows RowsOn(int shard, int shard_count) {
  return FirstIdsOn(kTable, kRows, shard, shard_count);
}

std::vector<v1::Rows> EveryTableOn(const JobPlan& job, int shard, int shard_count) {
  std::vector<v1::Rows> tables = {RowsOn(shard, shard_count)};
  if (job.evicts)
    tables.push_back(FirstIdsOn(kEvictingTable, job.most_pushes(), shard, shard_count));
  return tables;
}

absl::Status VisitPlaces(const JobPlan& job, const v1::Chunk& chunk,
                         absl::FunctionRef<absl::Status(int, std::span<const float>)> visit) {
  const int64_t pushes = job.most_pushes();
  std::vector<float> elements(pushes + 1);
  const auto copy = [&](const std::string& data, int64_t first, int64_t count) {
    if ((first + count) * sizeof(float) > data.size()) {
      return Broken(kReadsMakeSense, "a read of %s has a part of a block or row", job.name);
    }
    std::memcpy(elements.data(), &data[first * sizeof(float)], count * sizeof(float));
    return absl::OkStatus();
  };
  for (const v1::Tensor& piece : chunk.dense()) {
    for (int place = 0; place < kFirstRow; ++place) {
      const int64_t first = kDensePlaces[place].offset - piece.offset();
      if (piece.name() != kDensePlaces[place].tensor || first < 0 ||
          first * sizeof(float) >= piece.data().size()) {
        continue;
      }
      PARAMD_RETURN_IF_ERROR(copy(piece.data(), first, pushes + 1));
      if (elements.back() != kMark) {
        return Broken(kAllOrNothingOnce, "tensor %s of %s lacks its initial values", piece.name(),
                      job.name);
      }
      PARAMD_RETURN_IF_ERROR(visit(place, std::span(elements).first(pushes)));
    }
  }
  for (const v1::Rows& rows : chunk.sparse()) {
    if (rows.table() != kTable) continue;
    for (int64_t row = 0; row * sizeof(int64_t) < rows.ids().size(); ++row) {
      PARAMD_RETURN_IF_ERROR(copy(rows.data(), row * pushes, pushes));
      const int place = kFirstRow + static_cast<int>(IdAt(rows.ids(), row));
      PARAMD_RETURN_IF_ERROR(visit(place, std::span(elements).first(pushes)));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd::server::simulation
