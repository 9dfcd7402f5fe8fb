#include "worker/connection/forwarder.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/thread.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct fedmq_forwarder {
    fedmq_forward_fn *forward;
    fedmq_address_t address;
    struct sockaddr_un name;
    int listener, stop_fd;
    pthread_t thread;
    fedmq_error_t failure;
    atomic_bool has_failed;
    atomic_uint_least64_t received_bytes;
};

/* Any process can connect to `listener`. -1 on failure, or once `stop_fd` is readable. */
static int accept_own_process(const fedmq_forwarder_t *self)
{
    struct pollfd descriptors[] = {{self->stop_fd, POLLIN, 0}, {self->listener, POLLIN, 0}};
    while (poll(descriptors, FEDMQ_COUNT(descriptors), -1) < 0 || !descriptors[0].revents) {
        int socket = accept4(self->listener, nullptr, nullptr, SOCK_CLOEXEC);
        if (socket < 0 && errno == EAGAIN)
            continue;
        if (socket < 0)
            break;
        struct ucred peer = {};
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
        if (peer.pid == getpid())
            return socket;
        close(socket);
    }
    return -1;
}

static void *run_forwarder(void *argument)
{
    fedmq_forwarder_t *self = argument;
    fedmq_set_batch_scheduling();
    int socket = accept_own_process(self);
    if (socket < 0)
        return nullptr;
    self->has_failed = !self->forward(&self->address, socket, self->stop_fd, &self->received_bytes,
                                      &self->failure);
    shutdown(socket, SHUT_RDWR); /* a forked child may share the descriptor */
    close(socket);
    return nullptr;
}

static void free_forwarder(fedmq_forwarder_t *self)
{
    fedmq_close_descriptor(&self->listener);
    fedmq_close_descriptor(&self->stop_fd);
    free(self);
}

/* Returns the size of `name`. gVisor does not autobind a socket that has no name. */
static socklen_t generate_abstract_name(struct sockaddr_un *name)
{
    uint64_t random;
    randombytes_buf(&random, sizeof random);
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "fedmq-%016" PRIx64, random);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

fedmq_forwarder_t *fedmq_forwarder_new(fedmq_forward_fn *forward, const fedmq_address_t *address,
                                       fedmq_error_t *err)
{
    auto self = FEDMQ_NEW(fedmq_forwarder_t, .forward = forward, .address = *address);
    self->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    self->stop_fd = eventfd(0, EFD_CLOEXEC);
    socklen_t name_bytes = generate_abstract_name(&self->name);
    if (self->listener < 0 || self->stop_fd < 0 ||
        bind(self->listener, (struct sockaddr *)&self->name, name_bytes) != 0 ||
        listen(self->listener, SOMAXCONN) != 0)
        fedmq_fail_errno(err, "cannot open a local socket");
    else if (fedmq_thread_start(&self->thread, "fedmq-forwarder", run_forwarder, self, err))
        return self;
    free_forwarder(self);
    return nullptr;
}

void fedmq_forwarder_destroy(fedmq_forwarder_t **self_p)
{
    fedmq_forwarder_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    eventfd_write(self->stop_fd, 1);
    pthread_join(self->thread, nullptr);
    free_forwarder(self);
}

char *fedmq_forwarder_get_endpoint(const fedmq_forwarder_t *self)
{
    return fedmq_format("ipc://@%s", self->name.sun_path + 1);
}

uint64_t fedmq_forwarder_get_received_bytes(const fedmq_forwarder_t *self)
{
    return self->received_bytes;
}

const fedmq_error_t *fedmq_forwarder_get_failure(const fedmq_forwarder_t *self)
{
    return self && self->has_failed ? &self->failure : nullptr;
}
