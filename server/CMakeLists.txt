# Everything that holds state. It never links gRPC.
file(GLOB core_sources CONFIGURE_DEPENDS
  config/*.cc schedule/*.cc storage/*.cc checkpoint/*.cc step/*.cc order/*.cc)
add_library(paramd_core STATIC ${core_sources})
target_link_libraries(paramd_core
  PUBLIC paramd_kernels paramd_wire paramd_peer_messages spdlog::spdlog
         absl::flat_hash_set absl::random_random absl::synchronization absl::time
  PRIVATE re2::re2 PkgConfig::xxhash)

file(GLOB rpc_sources CONFIGURE_DEPENDS rpc/*.cc)
add_library(paramd_rpc STATIC ${rpc_sources})
target_link_libraries(paramd_rpc
  PUBLIC paramd_core
  PRIVATE paramd_channel paramd_stubs paramd_peer_stubs gRPC::grpc++_reflection)

# The program without its GPU back end, so that tests can link a simulated one in its place.
file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cc)
add_library(paramd_cli OBJECT ${cli_sources})
target_link_libraries(paramd_cli PRIVATE paramd_rpc paramd_client CLI11::CLI11 nlohmann_json::nlohmann_json)
if(TARGET paramd_health_messages)
  target_link_libraries(paramd_cli PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,paramd_health_messages>")
endif()

add_executable(paramd)
target_link_libraries(paramd PRIVATE paramd_cli paramd_cuda)
install(TARGETS paramd)
