# What the client library links. Installed with it, so that find_package(paramd) finds the same.
macro(paramd_find_client_dependencies)
  find_package(Threads ${ARGN})
  find_package(OpenSSL ${ARGN})
  find_package(absl CONFIG ${ARGN})
  # Debian and Ubuntu ship no CMake package for Protocol Buffers; newer releases need theirs.
  find_package(Protobuf CONFIG QUIET)
  if(NOT Protobuf_FOUND)
    find_package(Protobuf MODULE ${ARGN})
  endif()
  find_package(gRPC CONFIG ${ARGN})
endmacro()
