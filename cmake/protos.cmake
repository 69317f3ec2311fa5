# The libraries that protoc makes from proto/.
set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
file(GLOB_RECURSE own_protos CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/proto/*.proto")

# Adds a library of the messages that protoc makes from PROTOS. Calls are made by name, without stubs.
function(paramd_add_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ROOT" "PROTOS")
  if(NOT arg_ROOT)
    set(arg_ROOT "${PROJECT_SOURCE_DIR}/proto")
  endif()
  set(sources)
  foreach(proto IN LISTS arg_PROTOS)
    string(REGEX REPLACE "proto$" pb stem "${generated}/${proto}")
    add_custom_command(
      OUTPUT "${stem}.cc" "${stem}.h"
      COMMAND protobuf::protoc "-I${arg_ROOT}" "--cpp_out=${generated}" "${arg_ROOT}/${proto}"
      DEPENDS "${arg_ROOT}/${proto}" ${own_protos}
      VERBATIM)
    list(APPEND sources "${stem}.cc")
  endforeach()
  add_library(${name} STATIC ${sources})
  paramd_declare_layer(${name})
  target_compile_options(${name} PRIVATE -w)
  # The generated files reuse the names of their statics.
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${name} SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated}>")
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
endfunction()

paramd_add_proto_library(paramd_messages
  PROTOS paramd/v1/changes.proto paramd/v1/checkpoint.proto paramd/v1/cluster.proto paramd/v1/data.proto
         paramd/v1/job.proto paramd/v1/service.proto paramd/direct/v1/direct.proto)

paramd_add_proto_library(paramd_peer_messages
  PROTOS paramd/peer/v1/peer.proto paramd/store/v1/store.proto)
target_link_libraries(paramd_peer_messages PUBLIC paramd_messages)

paramd_add_proto_library(paramd_transfer_messages PROTOS paramd/peer/v1/transfer.proto)
target_link_libraries(paramd_transfer_messages PUBLIC paramd_peer_messages)

paramd_add_proto_library(paramd_serving_messages PROTOS paramd/serving/v1/serving.proto)
target_link_libraries(paramd_serving_messages PUBLIC paramd_messages)

# Reflection can describe the health checks only given these messages.
find_path(GRPC_PROTO_ROOT grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto)
if(GRPC_PROTO_ROOT)
  paramd_add_proto_library(paramd_health_messages
    ROOT "${GRPC_PROTO_ROOT}" PROTOS grpc/health/v1/health.proto)
endif()
