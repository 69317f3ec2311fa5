find_package(GTest REQUIRED)
find_package(benchmark REQUIRED)
include(GoogleTest)

add_library(paramd_simulated_gpu STATIC support/simulated_gpu.cc)
target_link_libraries(paramd_simulated_gpu PUBLIC paramd_gpu_host)

add_executable(paramd_simulated)
target_link_libraries(paramd_simulated PRIVATE paramd_cli paramd_simulated_gpu)

add_library(unreliable_disk MODULE support/unreliable_disk.cc)
target_link_libraries(unreliable_disk PRIVATE ${CMAKE_DL_LIBS})

# Tests read tests/golden, and start SERVER.
function(paramd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SERVER;PREFIX;FILTER" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  if(NOT arg_SERVER)
    set(arg_SERVER paramd)
  endif()
  gtest_discover_tests(${name}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_PREFIX "${arg_PREFIX}" TEST_FILTER "${arg_FILTER}"
    PROPERTIES TIMEOUT 600 ENVIRONMENT "PARAMD_SERVER=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${arg_SERVER}")
endfunction()

# The conformance suite is compiled once. It is linked to the real GPU back end, whose tests are
# skipped where there is no GPU, and to the simulated one.
add_library(conformance OBJECT
  client/devices_test.cc kernels/golden_test.cc kernels/shapes_test.cc kernels/transfers_test.cc)
target_link_libraries(conformance PUBLIC
  paramd_kernels paramd::client absl::str_format nlohmann_json::nlohmann_json GTest::gtest)
paramd_add_test(conformance_test LIBRARIES conformance paramd_cuda)
paramd_add_test(conformance_test_simulated LIBRARIES conformance paramd_simulated_gpu
  SERVER paramd_simulated PREFIX Simulated. FILTER "*/GPU")

paramd_add_test(simulated_gpu_test SOURCES kernels/simulated_gpu_test.cc LIBRARIES paramd_simulated_gpu)

paramd_add_test(unit_test
  SOURCES client/client_test.cc kernels/grid_test.cc kernels/thread_pool_test.cc
          server/machine_test.cc server/schedule_test.cc server/storage_test.cc
          server/element_codec_test.cc server/text_test.cc server/wire_message_test.cc
          ../server/cli/machine.cc
  LIBRARIES paramd::client paramd_core nlohmann_json::nlohmann_json)

add_executable(cpu_benchmark benchmarks/cpu_benchmark.cc)
target_link_libraries(cpu_benchmark PRIVATE paramd_kernels benchmark::benchmark)
# So that the plain loop is as fast as the compiler can make it.
target_compile_options(cpu_benchmark PRIVATE -O3 -fopenmp-simd)

add_executable(gpu_benchmark benchmarks/gpu_benchmark.cc)
target_link_libraries(gpu_benchmark PRIVATE paramd_cuda benchmark::benchmark)
add_executable(gpu_benchmark_simulated benchmarks/gpu_benchmark.cc)
target_link_libraries(gpu_benchmark_simulated PRIVATE paramd_simulated_gpu benchmark::benchmark)

get_target_property(kept_dir paramd_cuda PARAMD_KEPT_DIR)
if(kept_dir)
  target_compile_definitions(gpu_benchmark PRIVATE PARAMD_HAS_CUDA)
  cmake_path(REPLACE_FILENAME CMAKE_CUDA_COMPILER ptxas OUTPUT_VARIABLE ptxas)
  add_test(NAME CudaKernelsSpillNothingAndMove128Bits
    COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/kernels/check_ptx.py" "${ptxas}" "${kept_dir}")
endif()

# Here it is compiled and linted with the rest. A test builds it against the installed package.
add_executable(example_worker ../examples/cpp/worker.cc)
target_link_libraries(example_worker PRIVATE paramd::client)

add_library(thread_cluster STATIC support/thread_cluster.cc support/thread_worker.cc)
target_link_libraries(thread_cluster PUBLIC paramd_core)
# In a unity build GCC takes these sources for headers.
target_compile_options(thread_cluster PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
paramd_add_test(cluster_test
  SOURCES server/cluster_test.cc support/visible_abseil.cc LIBRARIES thread_cluster ${CMAKE_DL_LIBS})
# visible_abseil.cc finds Abseil's functions by the names of its own.
set_target_properties(cluster_test PROPERTIES ENABLE_EXPORTS ON)
target_link_options(cluster_test PRIVATE LINKER:--no-as-needed)

add_subdirectory(fuzz)
