#include "worker/secure/secure_context.h"

#include "common/alloc.h"
#include "worker/secure/unmask_log.h"

#include <inttypes.h>
#include <sodium.h>

bool fedmq_secure_context_open(fedmq_secure_context_t *self, fedmq_client_connection_t *connection,
                               fedmq_error_t *err)
{
    const char *directory = fedmq_get_variable("FEDMQ_UNMASKED"), *kit = connection->kit_path ?: "";
    self->connection = connection;
    self->log_directory = directory ? fedmq_strdup(directory) : fedmq_format("%s.unmasked", kit);
    if (!fedmq_is_key(connection->kit.signing_key))
        return !connection->kit_path || fedmq_secure_policy_check_no_roster(kit, err);
    self->policy = fedmq_secure_policy_new(&connection->kit);
    return fedmq_secure_policy_load(self->policy, kit, err);
}

void fedmq_secure_context_clear_secrets(fedmq_secure_context_t *self)
{
    if (self->client)
        fedmq_transfer_manager_end_upload(&self->connection->transfers);
    fedmq_secure_client_destroy(&self->client);
}

void fedmq_secure_context_end_task(fedmq_secure_context_t *self)
{
    fedmq_secure_context_clear_secrets(self);
    fedmq_params_release(&self->base);
    fedmq_input_clear(&self->input);
}

void fedmq_secure_context_destroy(fedmq_secure_context_t *self)
{
    fedmq_secure_context_end_task(self);
    fedmq_secure_policy_destroy(&self->policy);
    free(self->log_directory);
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

static fedmq_unmask_log_t get_unmask_log(const fedmq_secure_context_t *self, uint64_t job_id,
                                         uint64_t round)
{
    return (fedmq_unmask_log_t){self->log_directory, self->connection->job, job_id, round};
}

/* The error contains paths, so only the site's log gets the details. */
static bool report_log_error(const fedmq_secure_context_t *self, fedmq_error_t *err)
{
    fedmq_client_connection_log(self->connection, FEDMQ_LOG_ERROR, "%s", err->text);
    return fedmq_fail(err, FEDMQ_SYSTEM,
                      "cannot keep its record of unmasked rounds; see the site's log");
}

static bool read_cohort(const fedmq_secure_context_t *self, uint64_t job_id, uint64_t round,
                        fedmq_cohort_t *cohort, fedmq_error_t *err)
{
    return (fedmq_name_check(self->connection->job, "job name", err) &&
            fedmq_unmask_log_read(get_unmask_log(self, job_id, round), cohort, err)) ||
           report_log_error(self, err);
}

static bool check_task(const fedmq_secure_context_t *self, const fedmq_task_header_t *header,
                       fedmq_error_t *err)
{
    const fedmq_secure_options_t *options = &header->secure_options;
    if (self->policy && options->threshold == 0)
        return fedmq_fail(err, FEDMQ_DENIED,
                          "the site requires secure aggregation, and this task does not have it");
    if (self->policy && options->threshold < self->policy->min_threshold)
        return fedmq_fail(err, FEDMQ_DENIED,
                          "the site requires a threshold of at least %" PRIu64 ", not %" PRIu64,
                          self->policy->min_threshold, options->threshold);
    return !options->has_values ||
           read_cohort(self, header->job_id, header->round, &(fedmq_cohort_t){}, err);
}

static void send_rejection(const fedmq_secure_context_t *self, const char *type,
                           fedmq_assignment_id_t id, const fedmq_error_t *error)
{
    fedmq_client_connection_warn(self->connection, "this site has left a task: %s", error->text);
    auto builder = fedmq_begin_message(type);
    fedmq_put_assignment_id(&builder, id);
    fedmq_put_text(&builder, "error", error->text);
    fedmq_client_connection_send(self->connection, &builder);
}

bool fedmq_secure_context_accepts_task(fedmq_secure_context_t *self,
                                       const fedmq_task_header_t *header)
{
    fedmq_error_t error;
    if (check_task(self, header, &error))
        return true;
    send_rejection(self, "update", header->id, &error);
    return false;
}

bool fedmq_secure_context_check_collective(const fedmq_secure_context_t *self, fedmq_error_t *err)
{
    return !self->policy ||
           fedmq_fail(err, FEDMQ_DENIED,
                      "this kit requires secure aggregation, which a collective job lacks");
}

/* Hashes all fields of the task but its values and its run. */
static fedmq_digest_t hash_task(const fedmq_task_header_t *header, const char *job)
{
    const fedmq_secure_options_t *options = &header->secure_options;
    const char *texts[] = {"fedmq secure aggregation 2", job, header->name, header->config};
    uint64_t counts[] = {header->round, options->threshold, header->job_id, options->has_values};
    double numbers[] = {options->max_weight, options->range, options->clip_norm};
    fedmq_digest_t digest = {};
    for (size_t i = 0; i < FEDMQ_COUNT(texts); i++)
        digest = fedmq_digest_add_text(digest, texts[i]);
    digest = fedmq_digest_add(digest, counts, sizeof counts);
    digest = fedmq_digest_add(digest, numbers, sizeof numbers);
    digest = fedmq_digest_add(digest, header->layout->id, sizeof header->layout->id);
    return fedmq_digest_add(digest, options->frozen, options->frozen ? header->layout->count : 0);
}

bool fedmq_secure_context_begin(fedmq_secure_context_t *self, const fedmq_task_header_t *header,
                                const char *job, const fedmq_params_t *params,
                                fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    fedmq_input_t *input = &self->input;
    self->job_id = header->job_id;
    self->round = header->round;
    input->secure_options = &header->secure_options;
    input->task = hash_task(header, job);
    if (self->policy)
        input->model = fedmq_digest_add(input->task, params->values->data, params->layout->bytes);
    if (!header->secure_options.has_values)
        return true;
    input->base = self->base =
        fedmq_create_payload_params(&(fedmq_payload_t){.values = params->values->data},
                                    params->layout, nullptr, buffer_pool, err);
    return self->base != nullptr;
}

bool fedmq_secure_context_set_input(fedmq_secure_context_t *self,
                                    const fedmq_outgoing_update_t *update, const char **cause,
                                    fedmq_error_t *err)
{
    fedmq_input_t *input = &self->input;
    input->values = self->base ? update->params : nullptr;
    input->is_diff = update->is_diff;
    input->weight = update->weight;
    input->metrics = update->metrics;
    input->metric_count = update->metric_count;
    return fedmq_input_measure(input, cause, err);
}

static void put_metric_names(const fedmq_input_t *input, const char *key, bool is_included,
                             fedmq_message_builder_t *message)
{
    fedmq_put_list(message, key);
    for (size_t i = 0; i < input->metric_count; i++)
        if (fedmq_input_has_metric(input, &input->metrics[i]) == is_included)
            fedmq_put_text(message, nullptr, input->metrics[i].name);
    fedmq_put_end(message);
}

/* If the unmask log has become unreadable, check_cohort keeps the site out of the sum. */
static void put_cohort(const fedmq_secure_context_t *self, fedmq_message_builder_t *message)
{
    fedmq_cohort_t cohort = {};
    if (!read_cohort(self, self->job_id, self->round, &cohort, &(fedmq_error_t){}) || !cohort.id)
        return;
    fedmq_put_map(message, "cohort");
    fedmq_put_uint(message, "id", cohort.id);
    fedmq_put_uint(message, "site_count", cohort.site_count);
    fedmq_put_list(message, "sites");
    for (size_t i = 0; i < cohort.name_count; i++)
        fedmq_put_text(message, nullptr, cohort.names[i]);
    fedmq_put_end(message);
    fedmq_put_end(message);
}

void fedmq_secure_context_put_readiness(const fedmq_secure_context_t *self,
                                        fedmq_message_builder_t *message)
{
    const fedmq_input_t *input = &self->input;
    fedmq_put_map(message, "secure");
    fedmq_put_uint(message, "version", FEDMQ_SECURE_VERSION);
    fedmq_put_flag(message, "aegis", fedmq_masks_have_aegis());
    fedmq_put_flag(message, "zero_weight", input->weight == 0);
    put_metric_names(input, "metrics", true, message);
    if (input->secure_options->clip_norm == 0)
        put_metric_names(input, "omitted_metrics", false, message);
    if (input->secure_options->has_values)
        put_cohort(self, message);
    fedmq_put_end(message);
}

/* ---- Requests -------------------------------------------------------------------------------- */

/* Runs before each response in a sum of updates, and logs the cohort before any share is sent. */
static bool check_cohort(const fedmq_secure_context_t *self, fedmq_error_t *err)
{
    fedmq_cohort_t current, recorded = {};
    if (!fedmq_secure_client_get_cohort(self->client, &current))
        return true;
    if (!read_cohort(self, self->job_id, self->round, &recorded, err))
        return false;
    if (recorded.id != 0)
        return fedmq_cohorts_match(&recorded, &current) ||
               fedmq_fail(err, FEDMQ_DENIED,
                          "the site has helped to unmask round %" PRIu64 " over other sites",
                          self->round);
    return !fedmq_secure_client_is_unmasking(self->client) ||
           fedmq_unmask_log_write(get_unmask_log(self, self->job_id, self->round), &current, err) ||
           report_log_error(self, err);
}

static bool process_request(fedmq_secure_context_t *self, const fedmq_task_header_t *header,
                            fedmq_value_t request, fedmq_error_t *err)
{
    if (!fedmq_task_header_has_id(header, self->id))
        fedmq_secure_context_clear_secrets(self);
    if (!self->client) {
        if (!check_task(self, header, err))
            return false;
        self->client = fedmq_secure_client_new(&self->input, self->policy);
        self->id = header->id;
        self->transfer = (uint64_t)randombytes_random() << 1 | 1;
    }
    fedmq_transfer_manager_end_upload(&self->connection->transfers);
    if (!fedmq_secure_client_receive_request(self->client, request, err))
        return false;
    if (check_cohort(self, err))
        return true;
    fedmq_secure_context_clear_secrets(self); /* or a repeated request would get the shares */
    return false;
}

/* Masked values are computed as they are sent, and are the same on every read. */
typedef struct {
    fedmq_payload_stream_t stream;
    const fedmq_secure_client_t *client; /* the upload is ended before this is destroyed */
} masked_stream_t;

static const uint8_t *read_masked_values(fedmq_payload_stream_t *stream, fedmq_range_t range,
                                         uint8_t *scratch, fedmq_error_t *)
{
    fedmq_secure_client_fill(((masked_stream_t *)stream)->client, range.offset, scratch,
                             range.byte_count);
    return scratch;
}

static void free_masked_stream(fedmq_payload_stream_t *stream)
{
    free(stream);
}

static void send_response(fedmq_secure_context_t *self)
{
    static const fedmq_payload_stream_ops_t ops = {.read = read_masked_values,
                                                   .destroy = free_masked_stream};
    auto response = fedmq_begin_message("secure");
    fedmq_put_assignment_id(&response, self->id);
    fedmq_secure_client_put_response(self->client, &response);
    size_t bytes;
    if (fedmq_secure_client_has_values(self->client, &bytes)) {
        auto masked = FEDMQ_NEW(masked_stream_t, {&ops, bytes, .references = 1}, self->client);
        fedmq_transfer_manager_offer(&self->connection->transfers, &response, &masked->stream,
                                     self->transfer);
    }
    fedmq_client_connection_send(self->connection, &response);
}

void fedmq_secure_context_on_request(fedmq_secure_context_t *self,
                                     const fedmq_task_header_t *header, fedmq_value_t request)
{
    fedmq_assignment_id_t id = fedmq_get_assignment_id(request);
    fedmq_error_t error = {FEDMQ_DENIED, "the site no longer has its update"};
    if (fedmq_task_header_has_id(header, id) && self->input.secure_options &&
        process_request(self, header, request, &error)) {
        send_response(self);
        return;
    }
    fedmq_sanitize_text(error.text);
    send_rejection(self, "secure", id, &error);
}
