/* The config file that Kuscia mounts for a task, in either format that SecretFlow uses. */
#pragma once

#include "common/kit.h"

#include <jansson.h>

/* The name of the only port that fedmq uses. */
#define FEDMQ_KUSCIA_PORT "fed"

constexpr uint16_t FEDMQ_KUSCIA_GATEWAY_PORT = 80;

/* The pair of `name` and `role` is unique. */
typedef struct {
    fedmq_name_t name;
    const char *role;
    fedmq_address_t endpoint;
    size_t replica_count;
    bool is_own;
} fedmq_kuscia_party_t;

typedef struct {
    fedmq_name_t id;
    fedmq_kuscia_party_t *parties; /* sorted by name and role, as Kuscia's order varies by party */
    size_t party_count;
    const fedmq_kuscia_party_t *own;
    uint16_t port;    /* to listen on */
    json_t *ports;    /* all allocated ports, name to number */
    json_t *settings; /* an object */
    json_t *cluster;  /* private */
} fedmq_kuscia_task_t;

/* Close `self` even on failure. */
bool fedmq_kuscia_task_load(fedmq_kuscia_task_t *self, const char *path, fedmq_error_t *err);
void fedmq_kuscia_task_close(fedmq_kuscia_task_t *self);

/* Returns another entry with the name of `party`, or nullptr. */
const fedmq_kuscia_party_t *fedmq_kuscia_find_other_role(const fedmq_kuscia_task_t *self,
                                                         const fedmq_kuscia_party_t *party);
