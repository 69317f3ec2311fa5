#pragma once

#include <cstddef>

#include "kernels/memory.h"

namespace paramd::kernels {

// Zeroed host memory, aligned to a cache line. A large piece takes no physical memory until it is
// written, and asks for huge pages. Throws OutOfMemory.
Memory AllocatePages(size_t bytes);

// Gives the system the whole pages within a part of such memory back. Their content is lost.
void ReleasePages(void* data, size_t bytes);

}  // namespace paramd::kernels
