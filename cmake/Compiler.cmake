# Clang builds the fuzzers and parses the code for clang-tidy.
if(NOT (CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 16)
   AND NOT (CMAKE_C_COMPILER_ID STREQUAL Clang AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 22))
  message(FATAL_ERROR
    "fedmq needs GCC 16 or later, and ${CMAKE_C_COMPILER} is ${CMAKE_C_COMPILER_ID} "
    "${CMAKE_C_COMPILER_VERSION}. Set CC to a newer compiler, or unset CC and put micromamba, mamba "
    "or conda on the PATH to have one installed. Then delete ${PROJECT_BINARY_DIR} and build again.")
endif()

set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Assertions stay on in every build, and frame pointers let a profiler unwind every build.
set(CMAKE_C_FLAGS_RELEASE -O3)
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O3 -g")
add_compile_options(-fno-omit-frame-pointer)

# A fused multiply-add would make results differ between processors.
add_compile_options(-ffp-contract=off)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wmissing-prototypes -Wformat=2
                    -Wno-format-nonliteral -Wvla)

if(FEDMQ_SANITIZE)
  # Reports need only line tables, and tracking variables in the instrumented kernels is slow.
  add_compile_options(-O1 -g1 -fsanitize=${FEDMQ_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FEDMQ_SANITIZE})
elseif(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  add_compile_options(-fstack-protector-strong -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2)
  add_link_options(LINKER:-z,relro,-z,now)
endif()

if(FEDMQ_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

find_program(FEDMQ_CCACHE ccache)
if(FEDMQ_CCACHE AND NOT CMAKE_C_COMPILER_LAUNCHER)
  set(CMAKE_C_COMPILER_LAUNCHER ${FEDMQ_CCACHE})
endif()
