add_subdirectory(xgboost)

# Everything except main() and the users of its command table, so that tests can link it.
set(main_sources completion.c main.c manual.c)
fedmq_add_library(fedmq_cli STATIC *.c kuscia/*.c xgboost/bridge.c EXCLUDE ${main_sources})
target_link_libraries(fedmq_cli PUBLIC
  fedmq_broker
  fedmq_common
  fedmq_controllers
  fedmq_store
  fedmq_tunnel_client
  fedmq_xgboost
  PkgConfig::yaml
)

add_executable(fedmq ${main_sources})
target_compile_definitions(fedmq PRIVATE FEDMQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(fedmq PRIVATE fedmq_cli)
