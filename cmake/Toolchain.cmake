# Runs before project(). If no compiler was chosen and `cc` is older than GCC 16, it selects gcc-16,
# or installs conda-forge's. Compiler.cmake rejects a compiler that is still too old.

function(fedmq_select_compiler)
  execute_process(COMMAND cc -dumpversion OUTPUT_VARIABLE version ERROR_QUIET)
  if(CMAKE_C_COMPILER OR CMAKE_TOOLCHAIN_FILE OR DEFINED ENV{CC} OR version VERSION_GREATER_EQUAL 16)
    return()
  endif()
  find_program(compiler gcc-16 NO_CACHE)
  if(NOT compiler AND FEDMQ_CONDA)
    cmake_host_system_information(RESULT machine QUERY OS_PLATFORM)
    string(REPLACE x86_64 64 platform linux-${machine})
    fedmq_install_conda_packages(prefix gcc gcc_impl_${platform}=16)
    # The system's glibc and libraries replace the package's sysroot.
    set(multiarch ${machine}-linux-gnu)
    set(compiler ${prefix}/bin/system-gcc)
    file(CONFIGURE OUTPUT ${compiler} @ONLY CONTENT [[#!/bin/sh
exec "@prefix@/bin/@machine@-conda-linux-gnu-gcc" --sysroot=/ -idirafter /usr/include/@multiarch@ \
    -B/usr/lib/@multiarch@ -Wl,-rpath-link,/usr/lib/@multiarch@ "$@"
]])
    file(CHMOD ${compiler} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  endif()
  if(compiler)
    set(CMAKE_C_COMPILER ${compiler} CACHE FILEPATH "C compiler")
  endif()
endfunction()

fedmq_select_compiler()
