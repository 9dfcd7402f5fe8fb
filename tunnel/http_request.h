/* A reusable libcurl request to the tunnel, and the diagnosis of its failures. */
#pragma once

#include "common/address.h"
#include "tunnel/packet.h"

#include <curl/curl.h>

typedef struct {
    CURL *curl;
    fedmq_header_t header; /* of the request */
    fedmq_segment_t *body; /* nullptr while it is not in use */
    fedmq_packet_t response;
    uint64_t received_bytes; /* of segment data; the owner resets it */
    /* Private */
    char *url;
    struct curl_slist *fields;
    char detail[CURL_ERROR_SIZE];
} fedmq_http_request_t;

/* Initializes libcurl on the first call. nullptr on failure. */
CURLM *fedmq_create_curl_multi(void);

/* Call fedmq_http_request_close even if this fails. `self` must not move. */
bool fedmq_http_request_open(fedmq_http_request_t *self, const fedmq_address_t *url,
                             fedmq_error_t *err);
void fedmq_http_request_close(fedmq_http_request_t *self);

/* Prepares the handle to send or resend `header` and `body`. */
void fedmq_http_request_prepare(fedmq_http_request_t *self);

/* True if `response` is the broker's complete response to this request. The code is
 * FEDMQ_UNREACHABLE if a retry may help, FEDMQ_DENIED if a person must act, and otherwise
 * FEDMQ_INVALID. */
bool fedmq_http_request_check(const fedmq_http_request_t *self, CURLcode result,
                              fedmq_error_t *err);

/* The received part of a poll's segment, or nullptr. */
const fedmq_segment_t *fedmq_http_request_get_prefix(const fedmq_http_request_t *self);

/* A completed request's duration, without connecting and `held_us`. 0 if `held_us` is longer. */
uint64_t fedmq_http_request_get_transit_us(const fedmq_http_request_t *self);
