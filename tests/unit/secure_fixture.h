/* A secure server and its clients in memory, connected only by real messages. */
#pragma once

#include "broker/secure/secure_server.h"
#include "worker/secure/secure_client.h"

typedef struct {
    fedmq_name_t name;
    fedmq_params_t *update; /* a diff of floats, from -1 to 1 */
    fedmq_input_t input;
    fedmq_secure_policy_t *secure_policy;
    fedmq_secure_client_t *secure_client;
    fedmq_secure_step_t dropout_step; /* or FEDMQ_STEP_NONE */
    fedmq_error_t failure;            /* the reason why the site was dropped */
    uint32_t *upload;
} secure_fixture_site_t;

typedef struct fixture secure_fixture_t;

struct fixture {
    size_t count, value_count;
    fedmq_secure_options_t secure_options;
    fedmq_sum_parameters_t parameters;
    fedmq_word_layout_t word_layout;
    fedmq_params_t *base;
    secure_fixture_site_t *sites;
    fedmq_secure_server_t *secure_server;
    size_t share_response_count;
    /* May change a message before it is read. */
    void (*tamper)(secure_fixture_t *self, size_t site, bool is_request, msgpack_sbuffer *message);
    void *user;
};

typedef struct {
    size_t count, value_count;
    fedmq_secure_server_options_t server;
    bool has_policy;
} secure_fixture_options_t;

/* Each site has the weight 1, and the range is 1. The sum has begun. */
secure_fixture_t *secure_fixture_new(secure_fixture_options_t options);
void secure_fixture_destroy(secure_fixture_t *self);

/* Frees `request` and returns the site's response; or no bytes, with site->failure set. */
msgpack_sbuffer secure_fixture_send_request(secure_fixture_site_t *site, msgpack_sbuffer request);

/* The server's request for `site`. */
msgpack_sbuffer secure_fixture_build_request(const secure_fixture_t *self, size_t site);

/* Runs the steps before `last`, or all steps if `last` is FEDMQ_STEP_NONE. */
bool secure_fixture_run_until(secure_fixture_t *self, fedmq_secure_step_t last, fedmq_error_t *err);

/* After the last step: the largest error of the unmasked mean, or NaN with `err` set. */
double secure_fixture_measure_error(secure_fixture_t *self, fedmq_error_t *err);
