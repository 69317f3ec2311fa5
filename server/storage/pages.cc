#include "server/storage/pages.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace paramd::server {
namespace {

constexpr std::align_val_t kCacheLine{64};
// A process may only have some 65,000 mappings, so small pieces come from the heap.
constexpr size_t kMappedFromBytes = size_t{1} << 20;
// Below this, a huge page that is partly used would waste too large a share.
constexpr size_t kHugePagesFromBytes = size_t{8} << 20;

void* Allocate(size_t bytes) {
  if (bytes < kMappedFromBytes) return std::memset(::operator new(bytes, kCacheLine), 0, bytes);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  if (bytes >= kHugePagesFromBytes) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

}  // namespace

Pages::Pages(size_t bytes) : memory_(Allocate(bytes), Free{bytes}) {}

void Pages::Free::operator()(void* memory) const {
  if (bytes < kMappedFromBytes) {
    ::operator delete(memory, kCacheLine);
  } else {
    munmap(memory, bytes);
  }
}

}  // namespace paramd::server
