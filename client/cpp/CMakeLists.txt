# The installed headers. Every layer of the client speaks in their types.
add_library(paramd_client_headers INTERFACE)
target_compile_features(paramd_client_headers INTERFACE cxx_std_20)
target_include_directories(paramd_client_headers INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(paramd_client_headers INTERFACE absl::status absl::statusor absl::time Threads::Threads)

set(json "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
paramd_add_layer(paramd_client_transport transport
  PUBLIC paramd_client_headers paramd_channel absl::synchronization)
paramd_add_layer(paramd_client_session session PUBLIC paramd_client_transport)
paramd_add_layer(paramd_client_data data PUBLIC paramd_client_session)
paramd_add_layer(paramd_client_files files PUBLIC paramd_client_data PRIVATE ${json})
paramd_add_layer(paramd_client api PUBLIC paramd_client_headers PRIVATE paramd_client_files)
add_library(paramd::client ALIAS paramd_client)
set_target_properties(paramd_client PROPERTIES EXPORT_NAME client)

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/paramd")
write_basic_package_version_file(paramdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(
  TARGETS paramd_client paramd_client_files paramd_client_data paramd_client_session
          paramd_client_transport paramd_client_headers paramd_channel paramd_net paramd_wire
          paramd_form paramd_base paramd_messages
  EXPORT paramdTargets)
install(EXPORT paramdTargets NAMESPACE paramd:: DESTINATION "${package_dir}")
install(FILES
  "${PROJECT_SOURCE_DIR}/cmake/paramdConfig.cmake" "${PROJECT_SOURCE_DIR}/cmake/dependencies.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/paramdConfigVersion.cmake"
  DESTINATION "${package_dir}")
install(DIRECTORY include/paramd TYPE INCLUDE)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/proto/paramd/v1" DESTINATION "${CMAKE_INSTALL_DATADIR}/paramd/proto/paramd")
