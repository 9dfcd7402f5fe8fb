# Defines PkgConfig::sodium and PkgConfig::zmq.
#
# AEGIS, the fastest cipher, needs libsodium 1.0.19. If the system's is older and a conda
# client is on the PATH, both libraries come from conda-forge: libzmq too, because it links
# libsodium, and a process must load only one. FEDMQ_CONDA_PREFIX is then their prefix.

set(aegis_version 1.0.19)

function(fedmq_find_sodium prefix)
  if(prefix)
    list(PREPEND CMAKE_PREFIX_PATH ${prefix})
  endif()
  # FindPkgConfig would otherwise reuse cached results from another prefix.
  foreach(name sodium zmq)
    unset(${name}_FOUND CACHE)
    unset(pkgcfg_lib_${name}_${name} CACHE)
    pkg_check_modules(${name} QUIET REQUIRED IMPORTED_TARGET lib${name})
  endforeach()
endfunction()

execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --atleast-version=${aegis_version} libsodium
                RESULT_VARIABLE system_lacks_aegis)
if(system_lacks_aegis AND FEDMQ_CONDA AND NOT FEDMQ_SYSTEM_SODIUM AND NOT CMAKE_CROSSCOMPILING)
  fedmq_install_conda_packages(FEDMQ_CONDA_PREFIX conda zeromq=4.3.5 libsodium>=${aegis_version})
endif()
fedmq_find_sodium("${FEDMQ_CONDA_PREFIX}")

# Unlike a RUNPATH, an RPATH also decides which libzmq the system's czmq loads.
target_link_options(PkgConfig::zmq INTERFACE LINKER:--disable-new-dtags)

if(sodium_VERSION VERSION_GREATER_EQUAL aegis_version)
  message(STATUS "libsodium ${sodium_VERSION}: the cipher is AEGIS-128L")
elseif(FEDMQ_REQUIRE_AEGIS)
  message(FATAL_ERROR "libsodium ${sodium_VERSION} has no AEGIS. Put micromamba, mamba or conda on "
                      "the PATH and build again.")
else()
  message(NOTICE "libsodium ${sodium_VERSION} has no AEGIS: the cipher is AES-256-GCM on x86 and "
                 "XChaCha20-Poly1305 elsewhere, and large rounds are slower.")
  if(NOT FEDMQ_SYSTEM_SODIUM)
    message(NOTICE "For AEGIS, put micromamba, mamba or conda on the PATH and build again.")
  endif()
endif()
