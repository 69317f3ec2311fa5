option(PARAMD_BUILD_FUZZERS "Build the libFuzzer program, which needs Clang" OFF)

# Among the generated files of proto/, so that the linters pass over it too.
set(generated "${PROJECT_BINARY_DIR}/generated")
add_custom_command(
  OUTPUT "${generated}/inputs.pb.cc" "${generated}/inputs.pb.h"
  COMMAND protobuf::protoc "-I${CMAKE_CURRENT_SOURCE_DIR}" "-I${PROJECT_SOURCE_DIR}/proto"
          "--cpp_out=${generated}" inputs.proto
  DEPENDS inputs.proto
  VERBATIM)
set_source_files_properties("${generated}/inputs.pb.cc" PROPERTIES COMPILE_OPTIONS -w)
# clang-tidy needs the header even where the tests are not built.
add_custom_target(fuzz_inputs ALL DEPENDS "${generated}/inputs.pb.h")

add_library(fuzz_targets STATIC EXCLUDE_FROM_ALL
  chunk_target.cc config_target.cc folder_input.cc folder_targets.cc mutate.cc "${generated}/inputs.pb.cc")
target_link_libraries(fuzz_targets PUBLIC thread_cluster)
add_dependencies(fuzz_targets fuzz_inputs)
set_source_files_properties(config_target.cc PROPERTIES
  COMPILE_DEFINITIONS PARAMD_SEED_CONFIGS="${CMAKE_CURRENT_SOURCE_DIR}/configs")

paramd_add_test(fuzz_test SOURCES fuzz_test.cc LIBRARIES fuzz_targets)

if(PARAMD_BUILD_FUZZERS)
  add_executable(fuzzer fuzzer.cc)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
