# The back end's host side, which needs no toolkit.
add_library(paramd_gpu_host STATIC pipeline.cc gpu_backend.cc)
target_link_libraries(paramd_gpu_host PUBLIC paramd_kernels)

# paramd_cuda defines OpenCudaBackend, with or without CUDA behind it.
set(PARAMD_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc 12 or later works")
set(use_cuda ${PARAMD_CUDA})
# CMake 3.25.1 fails on a toolkit that lacks this library, as CUDA 13 does. Nothing links it.
if(CMAKE_VERSION VERSION_LESS 3.26 AND NOT TARGET CUDA::nvToolsExt)
  add_library(CUDA::nvToolsExt INTERFACE IMPORTED)
endif()
if(PARAMD_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  find_package(CUDAToolkit 12 QUIET)
  set(use_cuda OFF)
  if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
    set(use_cuda ON)
  endif()
endif()
if(NOT use_cuda)
  add_library(paramd_cuda STATIC without_toolkit.cc)
  target_link_libraries(paramd_cuda PUBLIC paramd_kernels)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # 90 brings PTX too, which the driver compiles for later chips.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
# CMake before 3.25.2 does not know that nvcc takes C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
add_library(paramd_cuda STATIC cuda_backend.cu cuda_device.cc)
# The static runtime looks for the driver only when it is first called, so the same program still
# serves on a machine that has none.
target_link_libraries(paramd_cuda PUBLIC paramd_gpu_host CUDA::cudart_static)
set_target_properties(paramd_cuda PROPERTIES
  CUDA_RUNTIME_LIBRARY None PARAMD_KEPT_DIR "${CMAKE_CURRENT_BINARY_DIR}/kept")
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/kept")
# The arithmetic of the CPU: denormals are zero, and only Fma fuses. Tests read the kept PTX.
set(nvcc_options --ftz=true --fmad=false --keep "--keep-dir=${CMAKE_CURRENT_BINARY_DIR}/kept")
list(APPEND nvcc_options --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
if(PARAMD_WERROR)
  list(APPEND nvcc_options --Werror=all-warnings)
endif()
target_compile_options(paramd_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
