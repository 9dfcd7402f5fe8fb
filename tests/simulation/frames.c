/* zmq_msg_t. libzmq has no API to set the User-Id property or the `more` flag of a message. */
#include "tests/simulation/network.h"

#include <string.h>

static_assert(sizeof(sim_frame_t) <= sizeof(zmq_msg_t), "a frame must fit in a message");

typedef struct sim_content {
    size_t reference_count, bytes;
    void *data, *hint;
    zmq_free_fn *release;
} content_t;

static sim_frame_t *get_frame(const zmq_msg_t *message)
{
    return (sim_frame_t *)message;
}

SIM_FAKE(int, zmq_msg_init, zmq_msg_t *message)
{
    *get_frame(message) = (sim_frame_t){};
    return 0;
}

SIM_FAKE(int, zmq_msg_init_size, zmq_msg_t *message, size_t bytes)
{
    content_t *content = fedmq_alloc(1, sizeof *content + bytes);
    *content = (content_t){.reference_count = 1, .bytes = bytes, .data = content + 1};
    *get_frame(message) = (sim_frame_t){.content = content};
    return 0;
}

SIM_FAKE(int, zmq_msg_init_data, zmq_msg_t *message, void *data, size_t bytes, zmq_free_fn *release,
         void *hint)
{
    zmq_msg_init_size(message, 0);
    *get_frame(message)->content = (content_t){1, bytes, data, hint, release};
    return 0;
}

SIM_FAKE(int, zmq_msg_close, zmq_msg_t *message)
{
    content_t *content = get_frame(message)->content;
    if (content && --content->reference_count == 0) {
        if (content->release)
            content->release(content->data, content->hint);
        free(content);
    }
    return zmq_msg_init(message);
}

SIM_FAKE(int, zmq_msg_move, zmq_msg_t *to, zmq_msg_t *from)
{
    zmq_msg_close(to);
    *get_frame(to) = *get_frame(from);
    return zmq_msg_init(from);
}

SIM_FAKE(int, zmq_msg_copy, zmq_msg_t *to, zmq_msg_t *from)
{
    zmq_msg_close(to);
    *get_frame(to) = *get_frame(from);
    if (get_frame(to)->content)
        get_frame(to)->content->reference_count++;
    return 0;
}

SIM_FAKE(void *, zmq_msg_data, zmq_msg_t *message)
{
    return get_frame(message)->content ? get_frame(message)->content->data : message;
}

SIM_FAKE(size_t, zmq_msg_size, const zmq_msg_t *message)
{
    return get_frame(message)->content ? get_frame(message)->content->bytes : 0;
}

SIM_FAKE(int, zmq_msg_more, const zmq_msg_t *message)
{
    return get_frame(message)->has_more;
}

SIM_FAKE(int, zmq_msg_get, const zmq_msg_t *message, int property)
{
    SIM_CHECK(property == ZMQ_SRCFD, "the property %d is not simulated", property);
    return get_frame(message)->descriptor;
}

SIM_FAKE(const char *, zmq_msg_gets, const zmq_msg_t *message, const char *property)
{
    return strcmp(property, "User-Id") == 0 ? get_frame(message)->user : nullptr;
}

sim_frame_t sim_frame_copy(const void *bytes, size_t count)
{
    zmq_msg_t message;
    zmq_msg_init_size(&message, count);
    memcpy(zmq_msg_data(&message), bytes, count);
    return *get_frame(&message);
}

sim_packet_t *sim_packet_new(sim_frame_t frame)
{
    sim_packet_t *packet = fedmq_alloc(1, sizeof *packet);
    packet->frame = frame;
    return packet;
}

void sim_packets_clear(struct sim_packets *packets)
{
    for (sim_packet_t *packet = TAILQ_FIRST(packets), *next; packet; packet = next) {
        next = TAILQ_NEXT(packet, link);
        zmq_msg_close(sim_get_zmq_message(&packet->frame));
        free(packet);
    }
    TAILQ_INIT(packets);
}
