# The public headers must compile, and link to libfedmq, as strict C11 and as C++.
enable_language(CXX)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "-Wall;-Wextra;-Werror" COMPILE_DEFINITIONS "")

add_executable(test_headers_c11 program.c)
target_compile_options(test_headers_c11 PRIVATE -pedantic-errors)
add_executable(test_headers_cxx program.cpp)

foreach(name IN ITEMS headers_c11 headers_cxx)
  # The C compiler links both, since only its sanitizer runtime matches the library.
  set_target_properties(test_${name} PROPERTIES
    C_STANDARD 11 CXX_STANDARD 11 C_EXTENSIONS OFF CXX_EXTENSIONS OFF LINKER_LANGUAGE C
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE fedmq_shared)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "^train 24\n$")
endforeach()
