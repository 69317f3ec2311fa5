# One library for each folder, with dependencies that only run down.

# Lets `target` include the headers of `folder`, by their paths from the root, and no others.
function(paramd_include_folder target scope folder)
  set(root "${PROJECT_BINARY_DIR}/layers/${target}")
  file(RELATIVE_PATH path "${PROJECT_SOURCE_DIR}" "${folder}")
  cmake_path(GET path PARENT_PATH parent)
  file(MAKE_DIRECTORY "${root}/${parent}")
  file(CREATE_LINK "${folder}" "${root}/${path}" SYMBOLIC)
  target_include_directories(${target} ${scope} "$<BUILD_INTERFACE:${root}>")
endfunction()

# Has paramd_check_layers check `target`. Generated code has no FOLDER. PARTS are other libraries of
# the same folder.
function(paramd_declare_layer target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FOLDER" "PARTS")
  set_property(GLOBAL APPEND PROPERTY PARAMD_LAYERS ${target})
  list(PREPEND arg_PARTS ${target})
  set_target_properties(${target} PROPERTIES
    PARAMD_FOLDER "${arg_FOLDER}" PARAMD_PARTS "${arg_PARTS}")
endfunction()

# Adds the library of one folder: paramd_add_layer(name folder [OBJECT] PUBLIC ... PRIVATE ...).
#
# A layer may link only those that were added before it, and its include path has only its own
# folder and those of the layers that it links. So a dependency that runs back does not compile.
function(paramd_add_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "OBJECT" "" "PUBLIC;PRIVATE")
  foreach(library IN LISTS arg_PUBLIC arg_PRIVATE)
    if(library MATCHES "^paramd_" AND NOT TARGET ${library})
      message(FATAL_ERROR "${name} cannot link ${library}, which is not a layer below it")
    endif()
  endforeach()

  set(source "${CMAKE_CURRENT_SOURCE_DIR}/${folder}")
  file(GLOB sources CONFIGURE_DEPENDS "${source}/*.cc")
  if(arg_OBJECT)
    add_library(${name} OBJECT ${sources})
  else()
    add_library(${name} STATIC ${sources})
  endif()
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  paramd_include_folder(${name} PUBLIC "${source}")
  paramd_declare_layer(${name} FOLDER "${source}")
endfunction()

# Adds a step to the build that refuses what the include paths cannot: see check_layers.py.
function(paramd_check_layers)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  get_property(layers GLOBAL PROPERTY PARAMD_LAYERS)
  foreach(layer IN LISTS layers)
    get_target_property(folder ${layer} PARAMD_FOLDER)
    get_target_property(parts ${layer} PARAMD_PARTS)
    get_target_property(links ${layer} LINK_LIBRARIES)
    list(TRANSFORM links REPLACE "^\\$<.*[:,]([a-z_]+)>$" "\\1")
    set(objects)
    foreach(part IN LISTS parts)
      list(APPEND objects "$<TARGET_OBJECTS:${part}>")
      list(APPEND inputs ${part} "$<TARGET_OBJECTS:${part}>")
    endforeach()
    string(APPEND table "${layer}\t${folder}\t${links}\t${objects}\n")
  endforeach()
  set(list "${PROJECT_BINARY_DIR}/layers/list.tsv")
  set(stamp "${PROJECT_BINARY_DIR}/layers/checked")
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_layers.py")
  file(GENERATE OUTPUT "${list}" CONTENT "${table}")
  add_custom_command(OUTPUT "${stamp}"
    COMMAND "${Python_EXECUTABLE}" "${script}" "${PROJECT_SOURCE_DIR}" "${list}" "${CMAKE_NM}"
    COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
    DEPENDS "${script}" "${list}" ${inputs}
    COMMENT "Checking the layers"
    VERBATIM)
  add_custom_target(check_layers ALL DEPENDS "${stamp}")
endfunction()
