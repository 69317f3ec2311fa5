set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
file(GLOB_RECURSE own_protos CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/*.proto")

# Adds a library of the code that protoc makes from PROTOS: messages, or with GRPC the stubs.
function(paramd_add_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GRPC" "ROOT" "PROTOS")
  if(NOT arg_ROOT)
    set(arg_ROOT "${CMAKE_CURRENT_SOURCE_DIR}")
  endif()
  set(suffix pb)
  set(output "--cpp_out=${generated}")
  if(arg_GRPC)
    set(suffix grpc.pb)
    set(output "--grpc_out=${generated}" "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
  endif()
  set(sources)
  foreach(proto IN LISTS arg_PROTOS)
    string(REGEX REPLACE "proto$" "${suffix}" stem "${generated}/${proto}")
    add_custom_command(
      OUTPUT "${stem}.cc" "${stem}.h"
      COMMAND protobuf::protoc "-I${arg_ROOT}" ${output} "${arg_ROOT}/${proto}"
      DEPENDS "${arg_ROOT}/${proto}" ${own_protos}
      VERBATIM)
    list(APPEND sources "${stem}.cc")
  endforeach()
  add_library(${name} STATIC ${sources})
  target_compile_options(${name} PRIVATE -w)
  # The generated files reuse the names of their statics.
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${name} SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated}>")
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf)
  if(arg_GRPC)
    target_link_libraries(${name} PUBLIC gRPC::grpc++)
  endif()
endfunction()

paramd_add_proto_library(paramd_messages
  PROTOS paramd/v1/checkpoint.proto paramd/v1/data.proto paramd/v1/job.proto paramd/v1/service.proto)
paramd_add_proto_library(paramd_stubs GRPC PROTOS paramd/v1/service.proto)
target_link_libraries(paramd_stubs PUBLIC paramd_messages)

paramd_add_proto_library(paramd_peer_messages
  PROTOS paramd/peer/v1/peer.proto paramd/store/v1/store.proto)
target_link_libraries(paramd_peer_messages PUBLIC paramd_messages)
paramd_add_proto_library(paramd_peer_stubs GRPC PROTOS paramd/peer/v1/peer.proto)
target_link_libraries(paramd_peer_stubs PUBLIC paramd_peer_messages)

# gRPC serves health checks by itself, but reflection can only describe them given these messages.
find_path(GRPC_PROTO_ROOT grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto)
if(GRPC_PROTO_ROOT)
  paramd_add_proto_library(paramd_health_messages
    ROOT "${GRPC_PROTO_ROOT}" PROTOS grpc/health/v1/health.proto)
endif()

# What both ends share, without gRPC.
add_library(paramd_wire STATIC
  address.cc config_json.cc config_reader.cc dtype.cc element_codec.cc encoding.cc file.cc
  job_form.cc job_layout.cc row_initializer.cc safetensors.cc scattered_bytes.cc size.cc text.cc
  wire_message.cc)
target_include_directories(paramd_wire PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
target_link_libraries(paramd_wire
  PUBLIC paramd_messages absl::flat_hash_map absl::status absl::statusor absl::str_format absl::strings
  PRIVATE "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
# Its loops rely on the vectoriser.
set_source_files_properties(element_codec.cc PROPERTIES COMPILE_OPTIONS -O3)

find_package(OpenSSL REQUIRED)
add_library(paramd_channel STATIC channel.cc credentials.cc handshake.cc tls.cc watched.cc)
target_link_libraries(paramd_channel
  PUBLIC paramd_wire absl::time gRPC::grpc++ gRPC::grpc OpenSSL::SSL OpenSSL::Crypto)
