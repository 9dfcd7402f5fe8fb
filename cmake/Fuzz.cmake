add_custom_target(fuzzers)

# Builds tests/fuzz/fuzz_NAME.c if FEDMQ_FUZZ is on. The other arguments are its libraries.
function(fedmq_fuzz_target name)
  if(NOT FEDMQ_FUZZ)
    return()
  endif()
  add_executable(fuzz_${name} ${PROJECT_SOURCE_DIR}/tests/fuzz/fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  # libFuzzer has no header that declares its entry points.
  target_compile_options(fuzz_${name} PRIVATE -Wno-missing-prototypes)
  add_dependencies(fuzzers fuzz_${name})
endfunction()
