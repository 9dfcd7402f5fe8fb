/* A read-only HTTP server on its own thread: health probes, metrics and the dashboard. */
#pragma once

#include "broker/http/stats_registry.h"
#include "common/kit.h"

typedef struct fedmq_http fedmq_http_t;

typedef struct {
    fedmq_address_t address;
    const char *directory; /* contains http.token */
    bool has_public_metrics;
} fedmq_http_settings_t;

/* Borrows `registry`. */
fedmq_http_t *fedmq_http_new(const fedmq_http_settings_t *settings,
                             fedmq_stats_registry_t *registry, fedmq_error_t *err);
void fedmq_http_destroy(fedmq_http_t **self_p);
