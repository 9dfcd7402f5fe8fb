/* Adds link latency on kernels without netem: creates two tun devices, and forwards each packet
 * between them after a fixed delay. Runs until it is killed. */
#include "common/alloc.h"

#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

/* MAX_PACKETS hold one second at 100 Mbit/s. While the queue is full, the kernel drops packets. */
enum { MTU_BYTES = 1500, MAX_PACKETS = 8192 };

typedef struct {
    int64_t due_ms;
    size_t byte_count;
    uint8_t data[MTU_BYTES];
} packet_t;

typedef struct {
    int source_fd;
    int destination_fd;
    int64_t delay_ms;
} direction_t;

static int64_t get_time_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int open_tun(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0)
        err(EXIT_FAILURE, "cannot create the tun device %s", name);
    return fd;
}

static void *forward_packets(void *argument)
{
    const direction_t *direction = argument;
    packet_t *queue = fedmq_alloc(MAX_PACKETS, sizeof *queue);
    for (size_t read_count = 0, write_count = 0;;) {
        while (write_count < read_count &&
               queue[write_count % MAX_PACKETS].due_ms <= get_time_ms()) {
            const packet_t *packet = &queue[write_count++ % MAX_PACKETS];
            if (write(direction->destination_fd, packet->data, packet->byte_count) < 0)
                warn("dropped a packet: write failed");
        }
        bool has_capacity = read_count - write_count < MAX_PACKETS;
        packet_t *next = &queue[read_count % MAX_PACKETS];
        ssize_t bytes =
            has_capacity ? read(direction->source_fd, next->data, sizeof next->data) : 0;
        if (bytes > 0) {
            next->byte_count = (size_t)bytes;
            next->due_ms = get_time_ms() + direction->delay_ms;
            read_count++;
        } else {
            struct pollfd source = {direction->source_fd, .events = has_capacity ? POLLIN : 0};
            poll(&source, 1, write_count < read_count ? 1 : -1);
        }
    }
    return nullptr;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: perf_delay DEVICE DEVICE ONE_WAY_MS");
    direction_t forward = {open_tun(argv[1]), open_tun(argv[2]), strtol(argv[3], nullptr, 10)};
    direction_t reverse = {forward.destination_fd, forward.source_fd, forward.delay_ms};
    pthread_t thread;
    if (pthread_create(&thread, nullptr, forward_packets, &reverse) != 0)
        errx(EXIT_FAILURE, "cannot start a thread");
    warnx("ready");
    forward_packets(&forward);
}
