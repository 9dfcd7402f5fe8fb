/* Access to TCP sockets that libzmq owns. libzmq may close a socket at any time and the descriptor
 * may be reused, so a socket is also identified by a cookie: its inode number. */
#pragma once

#include <stdint.h>
#include <sys/socket.h>

/* 0 unless `descriptor` is a socket. */
uint64_t fedmq_tcp_get_cookie(int descriptor);

/* 0 unless `descriptor` is a socket whose local port is `port`. */
uint64_t fedmq_tcp_get_accepted_cookie(int descriptor, uint16_t port);

uint64_t fedmq_tcp_get_received_bytes(int descriptor);

/* True if fedmq_tcp_get_received_bytes is always 0, as under gVisor. */
bool fedmq_tcp_lacks_byte_count(void);

bool fedmq_tcp_get_peer(int descriptor, uint64_t cookie, struct sockaddr_storage *peer);

void fedmq_tcp_shutdown(int descriptor, uint64_t cookie);

/* For a low-latency peer, pins the send buffer at a size that stays in the CPU cache. Other
 * connections keep the kernel's autotuning. Harmless if `descriptor` has been reused. */
void fedmq_tcp_tune_send_buffer(int descriptor);
