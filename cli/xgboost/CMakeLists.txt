# Generated while configuring, so that the linters find the header without a build.
find_program(FEDMQ_PROTOC protoc-c REQUIRED)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS federated.proto)
if(${CMAKE_CURRENT_SOURCE_DIR}/federated.proto IS_NEWER_THAN
   ${CMAKE_CURRENT_BINARY_DIR}/federated.pb-c.c)
  execute_process(COMMAND ${FEDMQ_PROTOC} --c_out=${CMAKE_CURRENT_BINARY_DIR} federated.proto
                  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
endif()

# XGBoost's two protocols.
add_library(fedmq_xgboost STATIC
  federated.c
  grpc.c
  listener.c
  tracker_request.c
  ring.c
  tracker.c
  ${CMAKE_CURRENT_BINARY_DIR}/federated.pb-c.c
)
target_include_directories(fedmq_xgboost SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fedmq_xgboost PUBLIC fedmq_client PRIVATE PkgConfig::nghttp2 PkgConfig::protobuf)
