# Builds alone too (cmake -S kernels), on a machine that has Highway and perhaps nvcc.
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED PROJECT_NAME)
  project(paramd_kernels LANGUAGES CXX)
endif()

find_package(hwy REQUIRED)
find_package(Threads REQUIRED)

add_library(paramd_kernels STATIC cpu/cpu_backend.cc cpu/pages.cc cpu/thread_pool.cc rules/shared_keys.cc)
# Highway includes it once for each instruction set.
set_source_files_properties(cpu/cpu_backend.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_features(paramd_kernels PUBLIC cxx_std_20)
# Only this folder, so that the kernels can include nothing else of the project.
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/include")
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/include/kernels" SYMBOLIC)
target_include_directories(paramd_kernels PUBLIC "${CMAKE_CURRENT_BINARY_DIR}/include")
target_link_libraries(paramd_kernels PRIVATE hwy::hwy PUBLIC Threads::Threads)
# Contraction would let the compiler fuse differently in a loop and in its tail.
target_compile_options(paramd_kernels PRIVATE -ffp-contract=off)
# Rules keep vectors in structs and arrays, which sizeless vectors forbid. Arm uses NEON.
set(PARAMD_DISABLED_TARGETS "" CACHE STRING "More of Highway's targets to leave out, such as HWY_SSE4")
set(disabled HWY_SVE HWY_SVE2 HWY_SVE_256 HWY_SVE2_128 HWY_RVV ${PARAMD_DISABLED_TARGETS})
list(JOIN disabled "|" disabled)
target_compile_definitions(paramd_kernels PRIVATE "HWY_DISABLED_TARGETS=(${disabled})")

add_subdirectory(cuda)
