pkg_check_modules(gmp REQUIRED IMPORTED_TARGET gmp)

add_library(mean_samples STATIC samples.c)
target_link_libraries(mean_samples PUBLIC fedmq_common)
add_library(mean_exact STATIC exact.c)
target_link_libraries(mean_exact PUBLIC mean_samples PkgConfig::gmp)

# The aarch64 kernel sets, under emulation, must match the native results that test_mean verifies.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64 OR FEDMQ_SANITIZE OR FEDMQ_FUZZ)
  return()
endif()
find_program(FEDMQ_CLANG clang-22)
find_program(FEDMQ_AARCH64_QEMU qemu-aarch64)
if(NOT FEDMQ_CLANG OR NOT FEDMQ_AARCH64_QEMU)
  message(STATUS "NEON is not tested: that needs clang-22 and qemu-aarch64")
  return()
endif()

add_executable(mean_digest digest.c)
target_link_libraries(mean_digest PRIVATE mean_samples)
set_target_properties(mean_digest PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(common ${PROJECT_SOURCE_DIR}/common)
file(GLOB sources CONFIGURE_DEPENDS ${common}/reduce/*.c)
list(REMOVE_ITEM sources ${common}/reduce/partial.c) # it needs libsodium, and has no SIMD
list(APPEND sources ${common}/alloc.c ${common}/error.c ${common}/text.c ${common}/tensor/dtype.c
     ${common}/tensor/lookup.c ${CMAKE_CURRENT_SOURCE_DIR}/digest.c
     ${CMAKE_CURRENT_SOURCE_DIR}/samples.c)
# Depending on the native program rebuilds this one when a header changes.
add_custom_command(
  OUTPUT mean_digest_aarch64
  COMMAND ${FEDMQ_CLANG} --target=aarch64-linux-gnu --no-default-config -std=gnu23 -O3
          -ffp-contract=off -D_GNU_SOURCE -Wall -Wextra -static
          -I${PROJECT_SOURCE_DIR} -I${common}/include ${sources} -lm -o mean_digest_aarch64
  DEPENDS ${sources} mean_digest
  VERBATIM)
add_custom_target(mean_aarch64 ALL DEPENDS mean_digest_aarch64)

foreach(kernel_set neon baseline)
  add_test(NAME mean_aarch64_${kernel_set}
           COMMAND bash -c "set -eo pipefail; ./mean_digest baseline | diff - <(\"$0\" ./mean_digest_aarch64 $1)"
                   ${FEDMQ_AARCH64_QEMU} ${kernel_set})
endforeach()
