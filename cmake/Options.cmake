# Tests, examples and benchmarks are on by default only in a top-level build.
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(development_default ON)
else()
  set(development_default OFF)
endif()

option(FEDMQ_TESTS "Build the unit tests" ${development_default})
option(FEDMQ_EXAMPLES "Build the examples" ${development_default})
option(FEDMQ_PERF "Build the benchmarks" ${development_default})
option(FEDMQ_PYTHON "Build the Python package (needs cffi and NumPy)" OFF)
option(FEDMQ_FUZZ "Build the fuzzers, with the tests (needs clang)" OFF)
option(FEDMQ_SYSTEM_SODIUM "Use the system's libsodium even if it has no AEGIS" OFF)
option(FEDMQ_REQUIRE_AEGIS "Fail if no libsodium with AEGIS is found" OFF)
set(FEDMQ_SANITIZE "" CACHE STRING "Sanitizers: address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
