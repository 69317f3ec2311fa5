set(json "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")

paramd_add_layer(paramd_base base
  PUBLIC absl::status absl::statusor absl::str_format absl::strings absl::synchronization absl::time)
paramd_add_layer(paramd_form form PUBLIC paramd_base paramd_messages absl::flat_hash_map PRIVATE ${json})
paramd_add_layer(paramd_wire wire PUBLIC paramd_form)
# Its loops rely on the vectoriser.
set_source_files_properties(wire/element_codec.cc PROPERTIES COMPILE_OPTIONS -O3)
paramd_add_layer(paramd_net net PUBLIC paramd_base OpenSSL::SSL OpenSSL::Crypto)
paramd_add_layer(paramd_channel channel PUBLIC paramd_net paramd_wire gRPC::grpc++ PRIVATE gRPC::grpc)
