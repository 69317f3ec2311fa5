file(GLOB client_sources CONFIGURE_DEPENDS *.cc)
add_library(paramd_client STATIC ${client_sources})
add_library(paramd::client ALIAS paramd_client)
set_target_properties(paramd_client PROPERTIES EXPORT_NAME client)
target_compile_features(paramd_client PUBLIC cxx_std_20)
target_include_directories(paramd_client PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(paramd_client
  PUBLIC absl::status absl::statusor absl::time Threads::Threads
  PRIVATE paramd_channel absl::synchronization "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/paramd")
write_basic_package_version_file(paramdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS paramd_client paramd_channel paramd_wire paramd_messages EXPORT paramdTargets)
install(EXPORT paramdTargets NAMESPACE paramd:: DESTINATION "${package_dir}")
install(FILES
  "${PROJECT_SOURCE_DIR}/cmake/paramdConfig.cmake" "${PROJECT_SOURCE_DIR}/cmake/dependencies.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/paramdConfigVersion.cmake"
  DESTINATION "${package_dir}")
install(DIRECTORY include/paramd TYPE INCLUDE)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/proto/paramd/v1" DESTINATION "${CMAKE_INSTALL_DATADIR}/paramd/proto/paramd")
