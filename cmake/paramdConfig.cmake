# find_package(paramd) defines the target paramd::client.
include("${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake")
paramd_find_client_dependencies(REQUIRED QUIET)
include("${CMAKE_CURRENT_LIST_DIR}/paramdTargets.cmake")
