#pragma once

#include <cstddef>

#include "kernels/memory.h"

namespace paramd::kernels {

// Zeroed host memory, aligned to a cache line. A large piece takes no physical memory until it is
// written, and asks for huge pages. Throws OutOfMemory.
Memory AllocatePages(size_t bytes);

}  // namespace paramd::kernels
