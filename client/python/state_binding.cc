#include "client/python/state_binding.h"

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "client/python/arrays.h"
#include "client/python/blocking.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"

namespace paramd::python {
namespace {

using GivenSlots = std::vector<std::pair<std::string, Array<const float>>>;
// Ids, updates and idle steps.
using GivenCounts = std::tuple<Array<const int64_t>, Array<const int64_t>, Array<const int64_t>>;
using GivenTensor = std::tuple<std::string, int64_t, GivenSlots>;
// Its rows, their slots, and its candidates.
using GivenTable = std::tuple<std::string, GivenCounts, GivenSlots, GivenCounts>;

template <class Element>
std::vector<Element> CopyOf(const Array<const Element>& array) {
  return {array.data(), array.data() + array.size()};
}

std::vector<Slot> SlotsFrom(const GivenSlots& given) {
  std::vector<Slot> slots;
  slots.reserve(given.size());
  for (const auto& [name, array] : given) slots.push_back({name, ShapeOf(array), CopyOf(array)});
  return slots;
}

RowCounts CountsFrom(const GivenCounts& given) {
  const auto& [ids, updates, idle] = given;
  return {CopyOf(ids), CopyOf(updates), CopyOf(idle)};
}

TableState TableFrom(const GivenTable& given) {
  const auto& [name, rows, slots, candidates] = given;
  return {name, CountsFrom(rows), SlotsFrom(slots), CountsFrom(candidates)};
}

nb::list Released(std::vector<Slot>& slots) {
  nb::list list;
  for (Slot& slot : slots) {
    list.append(nb::make_tuple(slot.name, slot.shape, Owning(std::move(slot.values))));
  }
  return list;
}

nb::object Released(RowCounts& counts) {
  return nb::make_tuple(Owning(std::move(counts.ids)), Owning(std::move(counts.updates)),
                        Owning(std::move(counts.idle)));
}

nb::object Released(OptimizerState state) {
  nb::list tensors;
  for (TensorState& tensor : state.tensors) {
    tensors.append(nb::make_tuple(tensor.name, tensor.updates, Released(tensor.slots)));
  }
  nb::list tables;
  for (TableState& table : state.tables) {
    tables.append(nb::make_tuple(table.name, Released(table.rows), Released(table.slots),
                                 table.candidates ? Released(*table.candidates) : nb::none()));
  }
  return nb::make_tuple(state.step, state.schedules, tensors, tables);
}

// For a Job and a CheckpointReader.
template <class Source>
void BindStateReads(nb::class_<Source>& source_class) {
  source_class
      .def(
          "optimizer_state",
          [](const Source& source, const std::optional<std::vector<std::string>>& names) {
            return Released(Blocking([&] { return source.ReadOptimizerState(names); }));
          },
          nb::arg().none())
      .def("initializer",
           [](const Source& source, const std::string& table) {
             return Blocking([&] { return source.Initializer(table); });
           })
      .def("scan_rows", [](const Source& source, const std::string& table, bool average) {
        return source.ScanRows(table, {average});
      });
}

void BindLoads(nb::class_<Job>& job_class) {
  job_class
      .def(
          "load_optimizer_state",
          [](const Job& job, std::optional<int64_t> step, const std::string& schedules,
             const std::vector<GivenTensor>& tensors, const std::vector<GivenTable>& tables,
             bool dry_run) {
            OptimizerState state{step, schedules};
            for (const auto& [name, updates, slots] : tensors) {
              state.tensors.push_back({name, updates, SlotsFrom(slots)});
            }
            for (const GivenTable& table : tables) state.tables.push_back(TableFrom(table));
            return Blocking([&] { return job.LoadOptimizerState(state, dry_run); });
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "load_table",
          [](const Job& job, const std::string& name,
             const std::optional<std::pair<Array<const int64_t>, Array<const float>>>& rows,
             const std::optional<GivenTable>& given, const CheckpointReader* rows_from,
             const CheckpointReader* state_from, const std::string& source_name,
             const std::string& init, bool dry_run) {
            const TableState state = given ? TableFrom(*given) : TableState();
            TableLoad load{name,      std::nullopt, given ? &state : nullptr,
                           rows_from, state_from,   source_name,
                           init,      dry_run};
            if (rows) load.rows = RowsIn{name, SpanOf(rows->first), SpanOf(rows->second)};
            return Blocking([&] { return job.LoadTable(load); });
          },
          nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
          nb::arg(), nb::arg(), nb::arg())
      .def(
          "await_peers",
          [](const Job& job, std::optional<double> seconds) {
            const absl::Duration timeout =
                seconds ? absl::Seconds(*seconds) : absl::InfiniteDuration();
            Blocking([&] {
              const ScopedTimeout bound(
                  timeout, absl::DeadlineExceededError("the other ranks did not arrive within " +
                                                       absl::FormatDuration(timeout)));
              return job.AwaitPeers();
            });
          },
          nb::arg().none())
      .def("rolled_back_to",
           [](const Job& job) { return Blocking([&] { return job.Describe(); }).rolled_back_to; });
}

}  // namespace

void BindState(nb::module_& module, nb::class_<Job>& job_class,
               nb::class_<CheckpointReader>& reader_class) {
  module.def("initial_rows", [](const std::string& init, int64_t dim,
                                const Array<const int64_t>& ids, const Array<float>& rows) {
    Blocking([&] { return InitialRows(init, dim, SpanOf(ids), SpanOf(rows)); });
  });
  module.def("complete_init", [](const std::string& init) { return Unwrap(CompleteInit(init)); });
  BindStateReads(job_class);
  BindStateReads(reader_class);
  BindLoads(job_class);
}

}  // namespace paramd::python
