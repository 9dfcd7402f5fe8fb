# Errors, allocation and names: all that the workflow may use.
set(base_sources alloc.c error.c collective_call.c tensor/dtype.c text.c)
add_library(fedmq_base STATIC ${base_sources})
target_include_directories(fedmq_base PUBLIC ${PROJECT_SOURCE_DIR} include)

fedmq_add_library(fedmq_common STATIC *.c */*.c codec/codecs/*.c EXCLUDE httpd.c ${base_sources})
fedmq_register_files(codec/codec.c CODEC codec/codecs/*.c)
target_link_libraries(fedmq_common PUBLIC
  fedmq_base PkgConfig::jansson PkgConfig::msgpack PkgConfig::sodium PkgConfig::zmq Threads::Threads m
  PRIVATE PkgConfig::gfshare)

add_library(fedmq_httpd STATIC httpd.c)
target_link_libraries(fedmq_httpd PUBLIC fedmq_common PkgConfig::microhttpd)

# It changes no result, and a loop with a choice is not vectorised without it.
set_source_files_properties(reduce/convert.c PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
