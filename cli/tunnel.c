/* The tunnel client as a separate process, for programs that link only libfedmq. */
#include "cli/command.h"
#include "cli/xgboost/listener.h"
#include "common/alloc.h"
#include "common/file.h"
#include "common/kit.h"
#include "common/log.h"
#include "common/thread.h"
#include "tunnel/client.h"

#include <poll.h>
#include <signal.h>
#include <sodium.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <sys/signalfd.h>
#include <unistd.h>

constexpr int ACCEPT_RETRY_MS = 50;

typedef struct connection {
    const fedmq_address_t *url;
    int socket, stop_fd;
    pthread_t thread;
    atomic_bool is_closed;
    LIST_ENTRY(connection) link;
} forwarded_connection_t;

LIST_HEAD(connections, connection);

static void *forward_connection(void *argument)
{
    forwarded_connection_t *connection = argument;
    fedmq_set_batch_scheduling();
    fedmq_error_t err;
    atomic_uint_least64_t received_bytes = 0;
    if (!fedmq_tunnel_client_run(connection->url, connection->socket, connection->stop_fd,
                                 &received_bytes, &err)) {
        FEDMQ_AUTO_FREE char *url = fedmq_address_format(connection->url);
        fedmq_log(FEDMQ_LOG_WARNING, "the broker at %s: %s", url, err.text);
    }
    close(connection->socket);
    connection->is_closed = true;
    return nullptr;
}

static void accept_connection(struct connections *connections, int listener,
                              const fedmq_address_t *url, int stop_fd)
{
    int socket = fedmq_accept(listener, &(fedmq_peer_t){});
    if (socket < 0) {
        poll(nullptr, 0, ACCEPT_RETRY_MS); /* after EMFILE, the listener stays readable */
        return;
    }
    auto connection = FEDMQ_NEW(forwarded_connection_t, url, socket, .stop_fd = stop_fd);
    fedmq_error_t err;
    if (fedmq_thread_start(&connection->thread, "fedmq-tunnel", forward_connection, connection,
                           &err)) {
        LIST_INSERT_HEAD(connections, connection, link);
        return;
    }
    fedmq_log(FEDMQ_LOG_WARNING, "%s", err.text);
    close(socket);
    free(connection);
}

static void join_connections(struct connections *connections, bool waits_for_all)
{
    for (forwarded_connection_t *connection = LIST_FIRST(connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        if (!waits_for_all && !connection->is_closed)
            continue;
        pthread_join(connection->thread, nullptr);
        LIST_REMOVE(connection, link);
        free(connection);
    }
}

static bool serve_connections(int listener, const fedmq_address_t *local,
                              const fedmq_address_t *url, fedmq_error_t *err)
{
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGINT);
    sigaddset(&stop_signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
    /* stop_fd is never read, so after a signal it stays readable for every thread. */
    FEDMQ_AUTO_CLOSE int stop_fd = signalfd(-1, &stop_signals, SFD_CLOEXEC);
    if (stop_fd < 0)
        return fedmq_fail_errno(err, "cannot watch for signals");
    printf("FEDMQ_ADDRESS=%s:%d\n", local->host, local->port);
    fflush(stdout);
    struct connections connections = LIST_HEAD_INITIALIZER(connections);
    struct pollfd poll_fds[] = {{stop_fd, POLLIN, 0}, {listener, POLLIN, 0}};
    while (poll(poll_fds, FEDMQ_COUNT(poll_fds), -1) < 0 || !poll_fds[0].revents) {
        join_connections(&connections, false);
        accept_connection(&connections, listener, url, stop_fd);
    }
    join_connections(&connections, true);
    return true;
}

static bool read_url(const fedmq_arguments_t *arguments, fedmq_address_t *url, fedmq_error_t *err)
{
    const char *path = fedmq_get_option(arguments, "kit");
    if (arguments->operand_count > 0) {
        if (!fedmq_address_parse_remote(arguments->operands[0], url, err))
            return false;
    } else if (path) {
        fedmq_kit_t kit;
        if (!fedmq_kit_load(path, &kit, err))
            return false;
        *url = kit.address;
        sodium_memzero(&kit, sizeof kit);
    }
    return url->scheme != FEDMQ_TCP ||
           fedmq_reject(err, "expected an http:// or https:// URL, or a kit with such an address");
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    fedmq_address_t url = {}, local = {.host = "127.0.0.1"};
    if (!read_url(arguments, &url, err) || !fedmq_read_listen_option(arguments, &local, err))
        return fedmq_fail_option(err, nullptr);
    FEDMQ_AUTO_CLOSE int listener = fedmq_listen(&local, false, err);
    return listener >= 0 && serve_connections(listener, &local, &url, err);
}

const fedmq_command_t fedmq_tunnel_command = {
    .name = "tunnel",
    .usage = "URL|--kit KIT [--listen HOST:PORT]",
    .summary = "Forward a C program's connections to a broker over HTTP",
    .details = "Python and the other commands connect to a URL directly. This command prints the\n"
               "FEDMQ_ADDRESS to give the program, and runs until SIGTERM or Ctrl-C.\n",
    .example = "fedmq tunnel https://broker.example.org --listen 127.0.0.1:7700",
    .options = {{"kit", "KIT", "read the URL from this kit", .variable = "FEDMQ_KIT"},
                {"listen", "HOST:PORT",
                 .help = "where programs connect (default: a free port of 127.0.0.1)"}},
    .operand_count = {.max = 1},
    .run = run_command,
};
