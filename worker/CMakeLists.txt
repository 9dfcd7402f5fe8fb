# libfedmq: plain libzmq and no czmq, which would take over its host's signals.
fedmq_add_library(fedmq_client_objects OBJECT *.c */*.c)
target_include_directories(fedmq_client_objects PUBLIC include)
target_compile_definitions(fedmq_client_objects PRIVATE FEDMQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(fedmq_client_objects PUBLIC fedmq_common)

add_library(fedmq_client STATIC)
target_link_libraries(fedmq_client PUBLIC fedmq_client_objects)

add_library(fedmq_shared SHARED)
target_link_libraries(fedmq_shared PRIVATE fedmq_client_objects)
target_include_directories(fedmq_shared INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/common/include>")
set_target_properties(fedmq_shared PROPERTIES
  OUTPUT_NAME fedmq VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# Part of the public API lives in common/, and nothing else here may pull it in.
target_link_options(fedmq_shared PRIVATE
  "LINKER:--undefined=fedmq_params_save,--undefined=fedmq_params_load,--no-undefined-version")
