# One target for each part, so that what a part may use is a fact of the build.

fedmq_add_library(fedmq_scheduler STATIC scheduler/*.c)
target_link_libraries(fedmq_scheduler PUBLIC fedmq_base)

fedmq_add_library(fedmq_store STATIC store/*.c)
target_link_libraries(fedmq_store PUBLIC fedmq_common PRIVATE PkgConfig::xxhash)

fedmq_add_library(fedmq_transport STATIC transport/*.c)
target_link_libraries(fedmq_transport PUBLIC fedmq_common PkgConfig::czmq)

fedmq_add_library(fedmq_rules STATIC rules/*.c rules/*/*.c)
fedmq_register_files(rules/rules.c AGGREGATOR rules/aggregators/*.c)
fedmq_register_files(rules/rules.c OPTIMIZER rules/optimizers/*.c)
# Neither changes a result, and loops with sqrt or a choice are not vectorised without them.
target_compile_options(fedmq_rules PRIVATE -fno-math-errno -fno-trapping-math)
target_link_libraries(fedmq_rules PUBLIC fedmq_common)

fedmq_add_library(fedmq_aggregate STATIC aggregate/*.c)
target_link_libraries(fedmq_aggregate PUBLIC fedmq_rules)

fedmq_add_library(fedmq_secure STATIC secure/*.c)
target_link_libraries(fedmq_secure PUBLIC fedmq_rules)

fedmq_add_library(fedmq_http STATIC http/*.c)
# ccache 4.7 does not hash the files that #embed reads, and would return a stale dashboard.
set_target_properties(fedmq_http PROPERTIES C_COMPILER_LAUNCHER "")
target_compile_definitions(fedmq_http PRIVATE FEDMQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(fedmq_http PUBLIC fedmq_common PRIVATE fedmq_httpd)

fedmq_add_library(fedmq_controllers STATIC controllers/*.c controllers/workflows/*.c)
fedmq_register_files(controllers/settings.c WORKFLOW controllers/workflows/*.c)
target_link_libraries(fedmq_controllers PUBLIC fedmq_client fedmq_rules)

fedmq_add_library(fedmq_core STATIC core/*.c)
target_link_libraries(fedmq_core PUBLIC fedmq_rules fedmq_scheduler PkgConfig::czmq)

fedmq_add_library(fedmq_reducers STATIC reducers/*.c reducers/*/*.c)
target_link_libraries(fedmq_reducers PUBLIC fedmq_aggregate fedmq_core fedmq_secure)

fedmq_add_library(fedmq_drivers STATIC drivers/*/*.c)
target_link_libraries(fedmq_drivers PUBLIC fedmq_controllers fedmq_core fedmq_transport)

fedmq_add_library(fedmq_broker STATIC server/*.c)
target_link_libraries(fedmq_broker PUBLIC
  fedmq_drivers fedmq_http fedmq_reducers fedmq_store fedmq_tunnel_server)
fedmq_register_files(server/registry.c REDUCER reducers/*.c)
fedmq_register_files(server/registry.c DRIVER drivers/*)
