/* The baseline of a round: a server sends model_bytes to each site over plain TCP, and receives
 * them back, without encryption or aggregation. */
#include "common/alloc.h"
#include "common/buffer.h"

#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    struct sockaddr_in address;
    size_t model_bytes;
    size_t round_count;
    uint8_t *model;
    pthread_barrier_t round_barrier;
    double *end_times_s; /* indexed by round */
} benchmark_t;

typedef struct {
    benchmark_t *benchmark;
    pthread_t thread;
    int socket;
    fedmq_buffer_t *update;
} site_t;

static void require_success(bool is_success, const char *operation)
{
    if (!is_success)
        err(EXIT_FAILURE, "%s", operation);
}

static fedmq_buffer_t *create_buffer(size_t bytes)
{
    fedmq_error_t error;
    fedmq_buffer_t *buffer = fedmq_buffer_new(nullptr, bytes, &error);
    require_success(buffer, "fedmq_buffer_new");
    return buffer;
}

static int create_socket(void)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require_success(fd >= 0, "socket");
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

static void send_all(int socket, const uint8_t *data, size_t bytes)
{
    for (size_t offset = 0; offset < bytes;) {
        ssize_t sent = send(socket, data + offset, bytes - offset, 0);
        require_success(sent > 0, "send");
        offset += (size_t)sent;
    }
}

static void receive_all(int socket, uint8_t *data, size_t bytes)
{
    for (size_t offset = 0; offset < bytes;) {
        ssize_t received = recv(socket, data + offset, bytes - offset, MSG_WAITALL);
        require_success(received > 0, "receive");
        offset += (size_t)received;
    }
}

static void run_site(const benchmark_t *benchmark)
{
    int server = create_socket();
    require_success(connect(server, (const void *)&benchmark->address, sizeof benchmark->address) ==
                        0,
                    "connect");
    fedmq_buffer_t *model = create_buffer(benchmark->model_bytes);
    for (size_t round = 0; round < benchmark->round_count; round++) {
        receive_all(server, model->data, benchmark->model_bytes);
        send_all(server, model->data, benchmark->model_bytes);
    }
    fedmq_buffer_release(&model);
    close(server);
}

static void *serve_site(void *argument)
{
    site_t *site = argument;
    benchmark_t *benchmark = site->benchmark;
    for (size_t round = 0; round < benchmark->round_count; round++) {
        send_all(site->socket, benchmark->model, benchmark->model_bytes);
        receive_all(site->socket, site->update->data, benchmark->model_bytes);
        if (pthread_barrier_wait(&benchmark->round_barrier) != 0) {
            struct timespec now;
            clock_gettime(CLOCK_MONOTONIC, &now);
            benchmark->end_times_s[round] = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
        }
    }
    return nullptr;
}

static void run_server(benchmark_t *benchmark, size_t site_count)
{
    fedmq_buffer_t *model = create_buffer(benchmark->model_bytes);
    benchmark->model = model->data;
    for (size_t i = 0; i < benchmark->model_bytes; i++)
        benchmark->model[i] = (uint8_t)(i % 251);
    benchmark->end_times_s = fedmq_alloc(benchmark->round_count, sizeof *benchmark->end_times_s);
    pthread_barrier_init(&benchmark->round_barrier, nullptr, (unsigned)site_count);

    int listener = create_socket();
    require_success(
        bind(listener, (const void *)&benchmark->address, sizeof benchmark->address) == 0, "bind");
    require_success(listen(listener, SOMAXCONN) == 0, "listen");
    site_t *sites = fedmq_alloc(site_count, sizeof *sites);
    for (site_t *site = sites; site < sites + site_count; site++) {
        *site = (site_t){benchmark, .socket = accept(listener, nullptr, nullptr),
                         create_buffer(benchmark->model_bytes)};
        require_success(site->socket >= 0, "accept");
        require_success(pthread_create(&site->thread, nullptr, serve_site, site) == 0,
                        "pthread_create");
    }
    for (site_t *site = sites; site < sites + site_count; site++) {
        pthread_join(site->thread, nullptr);
        if (memcmp(site->update->data, benchmark->model, benchmark->model_bytes) != 0)
            errx(EXIT_FAILURE, "the bytes received from site %td differ from the model",
                 site - sites);
        fedmq_buffer_release(&site->update);
    }
    for (size_t round = 0; round < benchmark->round_count; round++)
        printf("round %zu at %.6f\n", round + 1, benchmark->end_times_s[round]);
    free(sites);
    free(benchmark->end_times_s);
    fedmq_buffer_release(&model);
}

int main(int argc, char **argv)
{
    benchmark_t benchmark = {.address.sin_family = AF_INET};
    if ((argc != 5 && argc != 6) || inet_pton(AF_INET, argv[1], &benchmark.address.sin_addr) != 1)
        errx(2, "usage: perf_tcp IPV4 PORT BYTES ROUNDS [SITES]; SITES selects the server role");
    benchmark.address.sin_port = htons((uint16_t)strtoul(argv[2], nullptr, 10));
    benchmark.model_bytes = strtoull(argv[3], nullptr, 10);
    benchmark.round_count = strtoull(argv[4], nullptr, 10);
    if (argc == 6)
        run_server(&benchmark, strtoull(argv[5], nullptr, 10));
    else
        run_site(&benchmark);
    return EXIT_SUCCESS;
}
