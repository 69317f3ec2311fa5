#include "client/python/change_binding.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/python/arrays.h"
#include "client/python/blocking.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"

namespace paramd::python {
namespace {

nb::ndarray<nb::numpy, uint8_t> OwningBytes(std::vector<std::byte> bytes) {
  auto* const kept = new std::vector<std::byte>(std::move(bytes));
  const nb::capsule owner(
      kept, [](void* vector) noexcept { delete static_cast<std::vector<std::byte>*>(vector); });
  return {kept->data(), {kept->size()}, owner};
}

nb::object ToTuple(Change change) {
  nb::list dense;
  for (auto& [name, tensor] : change.dense) {
    dense.append(
        nb::make_tuple(name, tensor.shape, tensor.dtype, OwningBytes(std::move(tensor.bytes))));
  }
  nb::list rows;
  for (auto& [name, batch] : change.rows) {
    rows.append(
        nb::make_tuple(name, Owning(std::move(batch.ids)), Owning(std::move(batch.values))));
  }
  nb::list deleted;
  for (auto& [name, ids] : change.deleted) {
    deleted.append(nb::make_tuple(name, Owning(std::move(ids))));
  }
  return nb::make_tuple(change.cursor, change.step, change.complete, NameOf(change.reset), dense,
                        rows, deleted);
}

}  // namespace

void BindChanges(nb::module_& module, nb::class_<Job>& job_class) {
  nb::class_<ChangeReader>(module, "ChangeReader").def("next", [](ChangeReader& reader) {
    std::optional<Change> change = Blocking([&] { return reader.Next(); });
    return change ? ToTuple(*std::move(change)) : nb::object(nb::none());
  });
  job_class.def("changes", [](const Job& job, const std::string& since, bool follow, bool average) {
    return job.Changes({since, follow, average});
  });
}

}  // namespace paramd::python
