/* The broker's entry point. A process has at most one broker. */
#pragma once

#include "common/kit.h"

#include <limits.h>

typedef struct fedmq_broker fedmq_broker_t;

/* `directory` and `listen` are required. For any other field, zero selects the default. */
typedef struct {
    const char *directory;
    fedmq_address_t listen;      /* the host is an address, a name, or "*" for all */
    uint64_t stage_budget_bytes; /* default: four models, within half of the memory */
    size_t threads;              /* for encryption and folds; default: the available CPUs */
    uint64_t heartbeat_ms;       /* default 5 s; a connection times out after six intervals */
    char upstream[PATH_MAX];     /* a leaf's kit for its parent broker */
    bool one_port;               /* disables the bulk channel */
    bool has_http;               /* enables probes, metrics and the dashboard */
    fedmq_address_t http;        /* default: loopback, two ports above `listen` */
    fedmq_address_t tunnel;      /* for the control channel over HTTP; port 0 disables it */
    bool has_public_metrics;     /* /metrics requires no token */
} fedmq_broker_settings_t;

/* `http`, or its default. */
fedmq_address_t fedmq_broker_get_http_address(const fedmq_broker_settings_t *settings);

/* Locks the state directory and binds the ports. Clients in this process, with
 * FEDMQ_KIT_IN_PROCESS, are served after fedmq_broker_run starts. */
fedmq_broker_t *fedmq_broker_new(const fedmq_broker_settings_t *settings, fedmq_error_t *err);

/* Resumes the unfinished jobs and serves until fedmq_broker_stop. Then saves each job's newest
 * model, and notifies the sites of ended jobs. Returns false if a save failed. */
bool fedmq_broker_run(fedmq_broker_t *self, fedmq_error_t *err);

/* Any thread, or a signal handler. */
void fedmq_broker_stop(fedmq_broker_t *self);

void fedmq_broker_destroy(fedmq_broker_t **self_p);
