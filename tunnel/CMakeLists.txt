# The control lane over HTTP. libfedmq links none of it.
add_library(fedmq_tunnel_wire STATIC packet.c segment.c)
target_link_libraries(fedmq_tunnel_wire PUBLIC fedmq_common)

add_library(fedmq_tunnel_server STATIC tunnel_table.c tunnel_session.c connection_limiter.c server.c)
target_link_libraries(fedmq_tunnel_server
  PUBLIC fedmq_tunnel_wire fedmq_httpd PkgConfig::czmq)

add_library(fedmq_tunnel_client STATIC client.c http_request.c)
target_link_libraries(fedmq_tunnel_client PUBLIC fedmq_tunnel_wire fedmq_client PkgConfig::curl)
