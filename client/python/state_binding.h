#pragma once

#include "nanobind/nanobind.h"
#include "paramd/client.h"

namespace paramd::python {

// Optimizer state, loads of tables, and inits.
void BindState(nanobind::module_& module, nanobind::class_<Job>& job_class,
               nanobind::class_<CheckpointReader>& reader_class);

}  // namespace paramd::python
