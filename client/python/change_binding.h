#pragma once

#include "nanobind/nanobind.h"
#include "paramd/client.h"

namespace paramd::python {

// A job's changes.
void BindChanges(nanobind::module_& module, nanobind::class_<Job>& job_class);

}  // namespace paramd::python
