# Everything that holds state. It never links gRPC.
file(GLOB core_sources CONFIGURE_DEPENDS
  config/*.cc schedule/*.cc storage/*.cc checkpoint/*.cc step/*.cc order/*.cc)
add_library(paramd_core STATIC ${core_sources})
target_link_libraries(paramd_core
  PUBLIC paramd_kernels paramd_wire paramd_peer_messages spdlog::spdlog
         absl::flat_hash_set absl::random_random absl::synchronization absl::time
  PRIVATE re2::re2 PkgConfig::xxhash)

find_package(OpenSSL REQUIRED)
pkg_check_modules(libevent REQUIRED IMPORTED_TARGET libevent_core libevent_extra libevent_openssl)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)

file(GLOB rpc_sources CONFIGURE_DEPENDS access/*.cc rpc/*.cc)
add_library(paramd_rpc STATIC ${rpc_sources})
target_link_libraries(paramd_rpc
  PUBLIC paramd_core OpenSSL::SSL OpenSSL::Crypto
  PRIVATE paramd_channel paramd_stubs paramd_peer_stubs gRPC::grpc++_reflection)

# The scripts share one scope, in this order.
set(page_files index.html style.css common.js chart.js jobs.js catalog.js editor.js explorer.js main.js)
list(TRANSFORM page_files PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/http/page/")
set(page_source "${CMAKE_CURRENT_BINARY_DIR}/page_files.cc")
add_custom_command(
  OUTPUT "${page_source}"
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${page_files}" "-DOUTPUT=${page_source}"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/http/embed_page.cmake"
  DEPENDS ${page_files} http/embed_page.cmake
  VERBATIM)
set_source_files_properties("${page_source}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB http_sources CONFIGURE_DEPENDS http/*.cc)
add_library(paramd_http STATIC ${http_sources} "${page_source}")
target_link_libraries(paramd_http
  PUBLIC paramd_rpc
  PRIVATE PkgConfig::libevent PkgConfig::prometheus nlohmann_json::nlohmann_json)

# The program without its GPU back end, so that tests can link a simulated one in its place.
file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cc)
add_library(paramd_cli OBJECT ${cli_sources})
target_link_libraries(paramd_cli PRIVATE paramd_http paramd_client CLI11::CLI11 nlohmann_json::nlohmann_json)
if(TARGET paramd_health_messages)
  target_link_libraries(paramd_cli PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,paramd_health_messages>")
endif()

add_executable(paramd)
target_link_libraries(paramd PRIVATE paramd_cli paramd_cuda)
install(TARGETS paramd)
