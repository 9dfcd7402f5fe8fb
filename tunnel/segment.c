#include "tunnel/segment.h"

#include "common/alloc.h"

#include <assert.h>
#include <errno.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

/* Not zeroed, which would cost as much as filling it. */
static fedmq_segment_t *resize_segment(fedmq_segment_t *self, size_t capacity_bytes)
{
    fedmq_segment_t *resized = realloc(self, sizeof *self + capacity_bytes);
    if (!resized)
        fedmq_abort_out_of_memory();
    return resized;
}

fedmq_segment_t *fedmq_segment_new(size_t capacity_bytes)
{
    fedmq_segment_t *self = resize_segment(nullptr, capacity_bytes);
    *self = (fedmq_segment_t){.references = 1};
    return self;
}

fedmq_segment_t *fedmq_segment_retain(fedmq_segment_t *self)
{
    self->references++;
    return self;
}

void fedmq_segment_release(fedmq_segment_t **self_p)
{
    fedmq_segment_t *self = FEDMQ_TAKE(self_p);
    if (self && --self->references == 0)
        free(self);
}

bool fedmq_segment_fill(fedmq_segment_t **self_p, int socket, size_t max_bytes)
{
    fedmq_segment_t *self = *self_p;
    size_t old_bytes = self ? self->bytes : 0;
    if (old_bytes >= max_bytes)
        return true;
    int readable_bytes = 0;
    ioctl(socket, FIONREAD, &readable_bytes);
    size_t capacity_bytes = FEDMQ_MIN((size_t)FEDMQ_MAX(readable_bytes, 1), max_bytes - old_bytes);
    self = *self_p =
        self ? resize_segment(self, old_bytes + capacity_bytes) : fedmq_segment_new(capacity_bytes);
    ssize_t bytes = recv(socket, self->data + old_bytes, capacity_bytes, MSG_DONTWAIT);
    bool is_open = bytes > 0 || (bytes < 0 && errno == EAGAIN);
    self->bytes += (size_t)FEDMQ_MAX(bytes, 0);
    if (self->bytes == 0)
        fedmq_segment_release(self_p);
    return is_open;
}

void fedmq_reorder_buffer_put(fedmq_reorder_buffer_t *self, uint64_t sequence,
                              fedmq_segment_t **segment_p)
{
    assert(sequence < self->next_sequence + FEDMQ_WINDOW);
    fedmq_segment_t **slot = &self->segments[sequence % FEDMQ_WINDOW];
    if (sequence >= self->next_sequence && !*slot)
        *slot = fedmq_segment_retain(*segment_p);
    fedmq_segment_release(segment_p);
}

void fedmq_reorder_buffer_write_prefix(fedmq_reorder_buffer_t *self, uint64_t sequence,
                                       const fedmq_segment_t *prefix, int socket)
{
    if (sequence != self->next_sequence || prefix->bytes <= self->written_bytes)
        return;
    ssize_t bytes = send(socket, prefix->data + self->written_bytes,
                         prefix->bytes - self->written_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    self->written_bytes += (size_t)FEDMQ_MAX(bytes, 0);
}

bool fedmq_reorder_buffer_flush(fedmq_reorder_buffer_t *self, int socket)
{
    for (fedmq_segment_t **first; *(first = &self->segments[self->next_sequence % FEDMQ_WINDOW]);) {
        /* A faulty peer can repeat a segment with fewer bytes than its written prefix. */
        self->written_bytes = FEDMQ_MIN(self->written_bytes, (*first)->bytes);
        size_t remaining_bytes = (*first)->bytes - self->written_bytes;
        ssize_t bytes = send(socket, (*first)->data + self->written_bytes, remaining_bytes,
                             MSG_DONTWAIT | MSG_NOSIGNAL);
        if (bytes < 0 && errno == EAGAIN)
            return false;
        if (bytes >= 0 && (size_t)bytes < remaining_bytes) {
            self->written_bytes += (size_t)bytes;
            continue;
        }
        fedmq_segment_release(first);
        self->written_bytes = 0;
        self->next_sequence++;
    }
    return true;
}

void fedmq_reorder_buffer_clear(fedmq_reorder_buffer_t *self)
{
    for (size_t i = 0; i < FEDMQ_WINDOW; i++)
        fedmq_segment_release(&self->segments[i]);
}
