add_executable(faults_sites sites.c)
target_link_libraries(faults_sites PRIVATE fedmq_client)

add_executable(faults_controller controller.c)
target_link_libraries(faults_controller PRIVATE fedmq_client)

foreach(name IN ITEMS disk fuse network)
  add_library(faults_${name} MODULE ${name}.c)
  target_link_libraries(faults_${name} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(faults_${name} PROPERTIES PREFIX "" C_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
# It is also preloaded into the system's programs, which have no sanitizer runtime.
target_compile_options(faults_fuse PRIVATE -fno-sanitize=all)
target_link_options(faults_fuse PRIVATE -fno-sanitize=all)

add_custom_target(faults)
add_dependencies(faults fedmq faults_sites faults_controller faults_disk faults_fuse faults_network)
if(FEDMQ_PYTHON)
  add_dependencies(faults _native _describe)
endif()

add_library(libzmq_order OBJECT libzmq_order.c)
target_link_libraries(libzmq_order PRIVATE fedmq_client)
set_target_properties(libzmq_order PROPERTIES C_VISIBILITY_PRESET default)
foreach(call IN ITEMS close init_data recv send)
  target_link_options(libzmq_order INTERFACE LINKER:--wrap=zmq_msg_${call})
endforeach()
if(FEDMQ_SANITIZE STREQUAL thread)
  foreach(program IN ITEMS fedmq faults_sites faults_controller)
    target_link_libraries(${program} PRIVATE libzmq_order)
  endforeach()
endif()
