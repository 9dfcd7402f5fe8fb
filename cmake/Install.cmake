# The command, libfedmq and its headers, with files for pkg-config and find_package. All paths
# in them are relative, so the tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

# Libraries from conda-forge are copied to lib/fedmq, so that the tree does not depend on the cache.
set_target_properties(fedmq PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib}/fedmq)
set_target_properties(fedmq_shared PROPERTIES INSTALL_RPATH $ORIGIN/fedmq EXPORT_NAME fedmq)
install(TARGETS fedmq RUNTIME_DEPENDENCY_SET runtime_libraries)
if(FEDMQ_CONDA_PREFIX)
  install(RUNTIME_DEPENDENCY_SET runtime_libraries DESTINATION ${CMAKE_INSTALL_LIBDIR}/fedmq
          POST_INCLUDE_REGEXES /fedmq/conda/lib/ POST_EXCLUDE_REGEXES .)
endif()

install(TARGETS fedmq_shared EXPORT fedmq INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES worker/include/fedmq.h common/include/fedmq_types.h TYPE INCLUDE)

configure_file(cmake/fedmq.pc.in fedmq.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fedmq.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fedmq)
install(EXPORT fedmq NAMESPACE fedmq:: FILE fedmq-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(fedmq-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/fedmq-config-version.cmake DESTINATION ${package_dir})

# Runs fedmq with the remaining arguments, and installs its output as DIRECTORY/FILE.
function(fedmq_install_command_output directory file)
  set(path ${PROJECT_BINARY_DIR}/command_output/${file})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/command_output)
  add_custom_command(OUTPUT ${path} COMMAND fedmq ${ARGN} > ${path} DEPENDS fedmq)
  add_custom_target(command_output_${file} ALL DEPENDS ${path})
  install(FILES ${path} DESTINATION ${directory})
endfunction()

if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
  set(data_dir ${CMAKE_INSTALL_DATAROOTDIR})
  fedmq_install_command_output(${CMAKE_INSTALL_MANDIR}/man1 fedmq.1 manual)
  fedmq_install_command_output(${data_dir}/bash-completion/completions fedmq completion bash)
  fedmq_install_command_output(${data_dir}/zsh/site-functions _fedmq completion zsh)
  fedmq_install_command_output(${data_dir}/fish/vendor_completions.d fedmq.fish completion fish)
endif()
