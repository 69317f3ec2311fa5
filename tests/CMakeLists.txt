find_package(GTest REQUIRED)
find_package(benchmark REQUIRED)
include(GoogleTest)
# Tests may see every layer.
include_directories("${PROJECT_SOURCE_DIR}")

add_library(paramd_simulated_gpu STATIC support/simulated_gpu.cc)
target_link_libraries(paramd_simulated_gpu PUBLIC paramd_gpu_host)

add_executable(paramd_simulated)
target_link_libraries(paramd_simulated PRIVATE paramd_cli paramd_simulated_gpu)

add_library(unreliable_disk MODULE support/unreliable_disk.cc)
target_link_libraries(unreliable_disk PRIVATE ${CMAKE_DL_LIBS})

add_custom_target(test_programs)

# Adds a test program of SOURCES, and of every .cc file below FOLDERS but those in EXCEPT.
# Tests read tests/golden, and start SERVER. CI runs them under the sanitizers, and those marked
# RELEASE, which depend on the optimiser or need its speed, as built for release too.
function(paramd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "RELEASE" "SERVER;PREFIX;FILTER" "SOURCES;FOLDERS;EXCEPT;LIBRARIES")
  foreach(folder IN LISTS arg_FOLDERS)
    file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "${folder}/*.cc")
    list(REMOVE_ITEM found ${arg_EXCEPT})
    list(APPEND arg_SOURCES ${found})
  endforeach()
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  if(NOT arg_SERVER)
    set(arg_SERVER paramd)
  endif()
  add_dependencies(test_programs ${name} ${arg_SERVER})
  if(PARAMD_RELEASE_TESTS_ONLY AND NOT arg_RELEASE)
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
    return()
  endif()
  gtest_discover_tests(${name}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_PREFIX "${arg_PREFIX}" TEST_FILTER "${arg_FILTER}"
    PROPERTIES TIMEOUT 600 ENVIRONMENT "PARAMD_SERVER=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${arg_SERVER}")
endfunction()

# The conformance suite is compiled once. It is linked to the real GPU back end, whose tests are
# skipped where there is no GPU, and to the simulated one.
set(conformance_sources
  client/cpp/devices_test.cc kernels/golden_test.cc kernels/shapes_test.cc kernels/transfers_test.cc)
add_library(conformance OBJECT ${conformance_sources})
target_link_libraries(conformance PUBLIC
  paramd_kernels paramd::client absl::str_format nlohmann_json::nlohmann_json GTest::gtest)
paramd_add_test(conformance_test RELEASE LIBRARIES conformance paramd_cuda)
paramd_add_test(conformance_test_simulated LIBRARIES conformance paramd_simulated_gpu
  SERVER paramd_simulated PREFIX Simulated. FILTER "*/GPU")

paramd_add_test(simulated_gpu_test SOURCES kernels/simulated_gpu_test.cc LIBRARIES paramd_simulated_gpu)

# Each of these needs only the layers that it tests, and those below them.
set(json nlohmann_json::nlohmann_json)
paramd_add_test(common_test FOLDERS common kernels
  EXCEPT ${conformance_sources} kernels/simulated_gpu_test.cc
  LIBRARIES paramd_channel paramd_kernels ${json})
paramd_add_test(client_test FOLDERS client EXCEPT ${conformance_sources}
  LIBRARIES paramd::client paramd_client_files ${json})
paramd_add_test(leader_test FOLDERS server/schedule server/config server/records server/leader
  server/placement LIBRARIES paramd_leader paramd_placement ${json})
paramd_add_test(shard_test FOLDERS server/base server/storage server/log server/checkpoint server/shard
  LIBRARIES paramd_shard ${json})
paramd_add_test(edge_test FOLDERS server/access server/rpc server/http server/cli
  SOURCES ../server/cli/machine.cc LIBRARIES paramd_http paramd::client ${json})

add_executable(cpu_benchmark benchmarks/cpu_benchmark.cc)
target_link_libraries(cpu_benchmark PRIVATE paramd_kernels benchmark::benchmark)
# So that the plain loop is as fast as the compiler can make it.
target_compile_options(cpu_benchmark PRIVATE -O3 -fopenmp-simd)

# scripts/bench builds these three. The yardstick is built without NDEBUG, and again with it, since
# GCC 12 then makes its sparse step far faster.
foreach(name IN ITEMS bare_server bare_server_ndebug)
  add_executable(${name} EXCLUDE_FROM_ALL benchmarks/bare_server.cc)
  target_link_libraries(${name} PRIVATE absl::flat_hash_map Threads::Threads)
  target_compile_options(${name} PRIVATE -O3 -march=native -fno-math-errno -ffp-contract=fast)
endforeach()
target_compile_options(bare_server PRIVATE -UNDEBUG)
add_executable(simulated_scale EXCLUDE_FROM_ALL benchmarks/simulated_scale.cc
  simulation/network.cc simulation/virtual_executor.cc simulation/world.cc)
target_link_libraries(simulated_scale PRIVATE memory_cluster)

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

# Real nodes and model clients, with calls in memory in place of gRPC.
add_library(memory_cluster STATIC EXCLUDE_FROM_ALL
  support/memory_call.cc support/model_client.cc support/node_process.cc)
target_link_libraries(memory_cluster PUBLIC paramd_cluster)
paramd_add_test(simulation_test RELEASE FOLDERS simulation LIBRARIES memory_cluster)

add_library(thread_cluster STATIC EXCLUDE_FROM_ALL support/thread_cluster.cc support/thread_worker.cc)
target_link_libraries(thread_cluster PUBLIC memory_cluster)
paramd_add_test(cluster_test FOLDERS server/node
  SOURCES support/visible_abseil.cc LIBRARIES thread_cluster ${CMAKE_DL_LIBS})
# visible_abseil.cc finds Abseil's functions by the names of its own.
set_target_properties(cluster_test PROPERTIES ENABLE_EXPORTS ON)
target_link_options(cluster_test PRIVATE LINKER:--no-as-needed)

add_subdirectory(fuzz)
