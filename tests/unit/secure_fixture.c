#include "tests/unit/secure_fixture.h"

#include "common/alloc.h"

#include <math.h>
#include <stdio.h>

/* A matrix, which has one word for each value. */
static fedmq_params_t *create_zeros(size_t count)
{
    return fedmq_params_new(
        &(fedmq_tensor_t){"w", FEDMQ_F32, 2, (uint64_t[]){2, count / 2}, nullptr}, 1,
        &(fedmq_error_t){});
}

static void enrol_site(secure_fixture_site_t *site, json_t *roster)
{
    fedmq_kit_t kit = {};
    memcpy(kit.name, site->name, sizeof kit.name);
    memcpy(kit.signing_key, site->name, sizeof kit.signing_key);
    site->secure_policy = fedmq_secure_policy_new(&kit);
    json_decref(site->secure_policy->roster);
    site->secure_policy->roster = json_incref(roster);
    char hex[2 * FEDMQ_KEY_BYTES + 1];
    sodium_bin2hex(hex, sizeof hex, fedmq_secure_policy_get_public_key(site->secure_policy),
                   FEDMQ_KEY_BYTES);
    json_object_set_new(roster, site->name, json_string(hex));
}

/* The first two values are at the ends of the range at every site, where a sum would overflow. */
static void create_update(const secure_fixture_t *self, secure_fixture_site_t *site,
                          size_t site_index)
{
    site->update = create_zeros(self->value_count);
    float *values = fedmq_params_data(site->update);
    for (size_t i = 0; i < self->value_count; i++)
        values[i] = i < 2 ? (i ? -1 : 1) : (float)sin((double)(i * 1009 + site_index * site_index));
    site->input = (fedmq_input_t){.secure_options = &self->secure_options,
                                  .base = self->base,
                                  .values = site->update,
                                  .is_diff = true,
                                  .weight = 1};
    if (!fedmq_input_measure(&site->input, &(const char *){}, &site->failure))
        abort();
}

secure_fixture_t *secure_fixture_new(secure_fixture_options_t options)
{
    if (sodium_init() < 0)
        abort();
    secure_fixture_t *self = fedmq_alloc(1, sizeof *self);
    *self = (secure_fixture_t){.count = options.count,
                               .value_count = options.value_count,
                               .secure_options = {options.server.threshold, .has_values = true,
                                                  .max_weight = 1, .range = 1},
                               .parameters = {.is_aegis = fedmq_masks_have_aegis(),
                                              .site_count = options.count,
                                              .cohort_id = 1,
                                              .bounds = fedmq_alloc(1, sizeof(double)),
                                              .tensor_count = 1},
                               .base = create_zeros(options.value_count),
                               .sites = fedmq_alloc(options.count, sizeof *self->sites)};
    self->parameters.bounds[0] = 2 * (double)options.count; /* as a sizing sum finds it */
    self->word_layout = fedmq_create_word_layout(self->base->layout, &self->parameters);
    const char **names = fedmq_alloc(options.count, sizeof *names);
    json_t *roster = json_object();
    for (size_t i = 0; i < options.count; i++) {
        secure_fixture_site_t *site = &self->sites[i];
        snprintf(site->name, sizeof site->name, "site-%zu", i);
        names[i] = site->name;
        if (options.has_policy)
            enrol_site(site, roster);
        create_update(self, site, i);
        site->secure_client = fedmq_secure_client_new(&site->input, site->secure_policy);
    }
    self->secure_server = fedmq_secure_server_new(names, options.count, options.server);
    fedmq_secure_server_begin(self->secure_server, &self->parameters);
    json_decref(roster);
    free(names);
    return self;
}

void secure_fixture_destroy(secure_fixture_t *self)
{
    for (secure_fixture_site_t *site = self->sites; site < self->sites + self->count; site++) {
        fedmq_secure_client_destroy(&site->secure_client);
        fedmq_secure_policy_destroy(&site->secure_policy);
        fedmq_input_clear(&site->input);
        fedmq_params_release(&site->update);
        free(site->upload);
    }
    fedmq_secure_server_destroy(&self->secure_server);
    fedmq_params_release(&self->base);
    fedmq_clear_word_layout(&self->word_layout);
    free(self->parameters.bounds);
    free(self->sites);
    free(self);
}

msgpack_sbuffer secure_fixture_build_request(const secure_fixture_t *self, size_t site)
{
    fedmq_message_builder_t request = fedmq_begin_message("secure");
    fedmq_secure_server_put_request(self->secure_server, site, &request);
    fedmq_finish_message(&request);
    return request.bytes;
}

msgpack_sbuffer secure_fixture_send_request(secure_fixture_site_t *site, msgpack_sbuffer request)
{
    fedmq_message_t message;
    bool is_accepted = fedmq_message_open(&message, request.data, request.size, &site->failure);
    if (is_accepted) {
        is_accepted = fedmq_secure_client_receive_request(site->secure_client, message.fields,
                                                          &site->failure);
        fedmq_message_close(&message);
    }
    free(request.data);
    if (!is_accepted)
        return (msgpack_sbuffer){};
    size_t bytes;
    if (fedmq_secure_client_has_values(site->secure_client, &bytes) && !site->upload) {
        site->upload = fedmq_alloc(bytes, 1);
        fedmq_secure_client_fill(site->secure_client, 0, (uint8_t *)site->upload, bytes);
    }
    fedmq_message_builder_t response = fedmq_begin_message("secure");
    fedmq_secure_client_put_response(site->secure_client, &response);
    fedmq_finish_message(&response);
    return response.bytes;
}

static bool exchange_messages(secure_fixture_t *self, size_t site_index)
{
    secure_fixture_site_t *site = &self->sites[site_index];
    fedmq_secure_step_t step = fedmq_secure_server_get_step(self->secure_server);
    if (site->dropout_step && step >= site->dropout_step)
        return false;
    msgpack_sbuffer request = secure_fixture_build_request(self, site_index);
    if (self->tamper)
        self->tamper(self, site_index, true, &request);
    msgpack_sbuffer response = secure_fixture_send_request(site, request);
    self->share_response_count += fedmq_secure_client_is_unmasking(site->secure_client);
    if (self->tamper && response.data)
        self->tamper(self, site_index, false, &response);
    fedmq_message_t message;
    bool ok =
        response.data && fedmq_message_open(&message, response.data, response.size, &site->failure);
    if (ok) {
        ok =
            fedmq_secure_server_expects_response(self->secure_server, site_index, message.fields) &&
            fedmq_secure_server_receive_response(self->secure_server, site_index, message.fields,
                                                 &site->failure) &&
            (step != FEDMQ_STEP_MASK || site->upload);
        fedmq_message_close(&message);
    }
    free(response.data);
    if (ok && step == FEDMQ_STEP_MASK)
        fedmq_secure_server_mark_counted(self->secure_server, site_index);
    return ok;
}

bool secure_fixture_run_until(secure_fixture_t *self, fedmq_secure_step_t last, fedmq_error_t *err)
{
    fedmq_secure_server_t *secure_server = self->secure_server;
    while (fedmq_secure_server_get_step(secure_server) != last) {
        for (size_t i = 0; i < self->count && fedmq_secure_server_is_waiting(secure_server); i++)
            if (fedmq_secure_server_awaits(secure_server, i) && !exchange_messages(self, i))
                fedmq_secure_server_drop(secure_server, i);
        if (!fedmq_secure_server_advance(secure_server, err))
            return false;
    }
    return true;
}

double secure_fixture_measure_error(secure_fixture_t *self, fedmq_error_t *err)
{
    double totals[FEDMQ_TOTAL_METRICS], error = 0;
    fedmq_masks_t masks;
    bool is_recovered =
        fedmq_secure_server_recover_secrets(self->secure_server, totals, &masks, err);
    uint32_t *words = fedmq_alloc(self->value_count, sizeof *words);
    double *sums = fedmq_alloc(self->value_count, sizeof *sums), count = 0;
    for (size_t site = 0; site < self->count; site++) {
        if (!fedmq_secure_server_has_counted(self->secure_server, site))
            continue;
        count++;
        for (size_t i = 0; i < self->value_count; i++) {
            words[i] += self->sites[site].upload[i];
            sums[i] += ((float *)fedmq_params_data(self->sites[site].update))[i];
        }
    }
    fedmq_masks_apply(&masks, 0, words, self->value_count);
    double unit = self->parameters.bounds[0] / FEDMQ_FULL_SCALE / totals[FEDMQ_TOTAL_WEIGHT];
    for (size_t i = 0; i < self->value_count; i++)
        error = fmax(error, fabs((int32_t)words[i] * unit - sums[i] / count));
    fedmq_masks_clear(&masks);
    free(words);
    free(sums);
    return is_recovered ? error : NAN;
}
