# fedmq_add_library(NAME TYPE PATTERN... [EXCLUDE FILE...]): a library of the matching sources.
function(fedmq_add_library name type)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" EXCLUDE)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${arg_UNPARSED_ARGUMENTS})
  list(REMOVE_ITEM sources ${arg_EXCLUDE})
  add_library(${name} ${type} ${sources})

  # The lint build compiles each of these alone.
  list(TRANSFORM sources REPLACE "\\.c$" ".h")
  file(GLOB headers ${sources})
  target_sources(${name} PRIVATE FILE_SET own_headers TYPE HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}
                 FILES ${headers})
endfunction()

# fedmq_register_files(SOURCE MACRO PATTERN): for SOURCE, defines FEDMQ_<MACRO>S as MACRO(name) for
# each file that matches PATTERN.
function(fedmq_register_files source macro pattern)
  file(GLOB names CONFIGURE_DEPENDS ${pattern})
  list(TRANSFORM names REPLACE "^.*/([^.]*)(\\.c)?$" "${macro}(\\1)")
  list(JOIN names " " names)
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS "FEDMQ_${macro}S=${names}")
endfunction()
