#pragma once

// Compiles a function for several instruction sets, of which the loader picks one. ThreadSanitizer
// is not ready at that time.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(PARAMD_TSAN)
#define PARAMD_CLONED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default"), flatten))
#else
#define PARAMD_CLONED
#endif
