# ThreadSanitizer finds no races on one thread, and does not support its stack switches.
if(FEDMQ_SANITIZE MATCHES thread)
  return()
endif()

set(sources cluster.c collective.c compression.c controller.c disk.c frames.c main.c network.c
            oracle.c privacy.c runtime.c secure.c site.c sockets.c system.c tiers.c)
add_executable(simulation ${sources})
target_link_libraries(simulation PRIVATE fedmq_broker)
# czmq's calls also resolve to the fakes, so their symbols must be exported.
set_target_properties(simulation PROPERTIES C_VISIBILITY_PRESET default)
# A fake has the parameters of the function that it replaces.
target_compile_options(simulation PRIVATE -Wno-unused-parameter)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(STRINGS ${source} fakes REGEX "^SIM_FAKE")
  list(TRANSFORM fakes REPLACE "^[^,]*, ([a-z_]+),.*" "LINKER:--wrap=\\1")
  target_link_options(simulation PRIVATE ${fakes})
endforeach()

add_test(NAME simulation COMMAND simulation 500)
