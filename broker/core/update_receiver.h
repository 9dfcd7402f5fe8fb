/* Receives one payload from a site into a stream: from the message itself, or in chunks over as
 * many sessions as that takes. */
#pragma once

#include "broker/core/site.h"

/* It starts zeroed, and must not move. */
typedef struct {
    fedmq_payload_stream_t *stream; /* a reference; nullptr before the start */
    fedmq_payload_t offer;
    /* Private */
    fedmq_job_site_t *site;
    fedmq_host_t *host;
    fedmq_completion_t completion;
    fedmq_chunk_receiver_t *chunks;
    struct fedmq_inline_write *inline_write;
    bool is_queued;
} fedmq_update_receiver_t;

/* Takes the reference to `stream`. The completion may run within this call, and may free `self`. */
void fedmq_update_receiver_start(fedmq_update_receiver_t *self, fedmq_job_site_t *site,
                                 fedmq_payload_stream_t *stream, fedmq_payload_t offer,
                                 fedmq_completion_t completion);

/* The site has offered the payload again, on a new session. */
void fedmq_update_receiver_resume(fedmq_update_receiver_t *self);

/* Releases the stream. The completion does not run after this. */
void fedmq_update_receiver_clear(fedmq_update_receiver_t *self);
