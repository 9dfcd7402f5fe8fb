/* The admin API. A lost connection fails the current call, and the next call reconnects. */
#include "worker/admin.h"

#include "common/alloc.h"
#include "common/text.h"
#include "worker/rpc_client.h"

enum { CONNECT_TIMEOUT_MS = 3000 };

struct fedmq_admin {
    fedmq_options_t options; /* owns its strings */
    fedmq_rpc_client_t rpc;
};

static bool on_message(void *owner, fedmq_received_message_t **message_p, fedmq_error_t *)
{
    fedmq_rpc_client_take_reply(owner, message_p);
    return true;
}

static bool open_connection(fedmq_admin_t *self, bool retries_forever, fedmq_error_t *err)
{
    static const fedmq_connection_callbacks_t callbacks = {
        .kind = "admin", .connect_timeout_ms = CONNECT_TIMEOUT_MS, .on_message = on_message};
    fedmq_options_t options = self->options;
    if (!retries_forever) /* the call fails soon, so a warning would repeat its error */
        options.log = nullptr;
    self->rpc = (fedmq_rpc_client_t){};
    if (fedmq_client_connection_open(&self->rpc.connection, &options, &callbacks, &self->rpc,
                                     (fedmq_reconnect_state_t){.has_connected = retries_forever},
                                     err))
        return true;
    fedmq_client_connection_shutdown(&self->rpc.connection); /* the next call reconnects */
    return false;
}

fedmq_admin_t *fedmq_admin_new(const fedmq_options_t *options, fedmq_error_t *err)
{
    auto self = FEDMQ_NEW(fedmq_admin_t, .options = *options);
    self->options.kit = fedmq_strdup(options->kit);
    self->options.address = fedmq_strdup(options->address);
    self->options.job = nullptr;
    if (!open_connection(self, false, err))
        fedmq_admin_destroy(&self);
    return self;
}

void fedmq_admin_destroy(fedmq_admin_t **self_p)
{
    fedmq_admin_t *self = FEDMQ_TAKE(self_p);
    if (!self || fedmq_client_connection_is_inherited(&self->rpc.connection))
        return;
    fedmq_client_connection_destroy(&self->rpc.connection);
    free((char *)self->options.kit);
    free((char *)self->options.address);
    free(self);
}

/* Reconnects first if the connection is closed. */
static bool lock_connection(fedmq_admin_t *self, bool retries_forever, fedmq_error_t *err)
{
    fedmq_client_connection_t *connection = &self->rpc.connection;
    if (!fedmq_client_connection_lock(connection, err))
        return false;
    if (connection->state != FEDMQ_CONNECTION_CLOSED || connection->is_in_process)
        return true;
    fedmq_client_connection_unlock(connection);
    fedmq_client_connection_destroy(connection);
    return open_connection(self, retries_forever, err) &&
           fedmq_client_connection_lock(connection, err);
}

fedmq_received_message_t *fedmq_admin_call(fedmq_admin_t *self, fedmq_message_builder_t *request,
                                           fedmq_error_t *err)
{
    if (!lock_connection(self, false, err)) {
        free(request->bytes.data);
        return nullptr;
    }
    auto response = fedmq_rpc_call(&self->rpc, request, err);
    fedmq_client_connection_unlock(&self->rpc.connection);
    return response;
}

bool fedmq_admin_request(fedmq_admin_t *self, fedmq_message_builder_t *request, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_received_message_destroy) auto response = fedmq_admin_call(self, request, err);
    return response != nullptr;
}

const fedmq_kit_t *fedmq_admin_get_kit(const fedmq_admin_t *self)
{
    return &self->rpc.connection.kit;
}

static fedmq_message_builder_t begin_job_request(const char *type, const char *job)
{
    auto request = fedmq_begin_message(type);
    fedmq_put_text(&request, "job", job);
    return request;
}

char *fedmq_admin_status(fedmq_admin_t *self, const char *job, fedmq_error_t *err)
{
    if (job && !fedmq_name_check(job, "job name", err))
        return nullptr;
    fedmq_message_builder_t request = begin_job_request("status", job);
    FEDMQ_AUTO(fedmq_received_message_destroy) auto reply = fedmq_admin_call(self, &request, err);
    return reply ? fedmq_strdup(fedmq_get_required_text(reply->message.fields, "json")) : nullptr;
}

/* Takes `response`, which may be nullptr. Returns 0 on failure. */
static uint64_t read_handle(fedmq_received_message_t *response, fedmq_error_t *err)
{
    uint64_t handle =
        response ? fedmq_get_uint(fedmq_get_field(response->message.fields, "model"), "handle") : 0;
    if (response && handle == 0)
        fedmq_reject(err, "the broker's response has no model handle");
    fedmq_received_message_destroy(&response);
    return handle;
}

static void release_handles(fedmq_admin_t *self, const uint64_t *handles, size_t count)
{
    auto release = fedmq_begin_message("release");
    fedmq_put_list(&release, "release");
    for (size_t i = 0; i < count; i++)
        fedmq_put_uint(&release, nullptr, handles[i]);
    fedmq_put_end(&release);
    fedmq_client_connection_send(&self->rpc.connection, &release);
}

static bool submit_job(fedmq_admin_t *self, const char *settings,
                       const fedmq_named_params_t *models, size_t count, uint64_t *handles,
                       fedmq_error_t *err)
{
    /* Validate the settings first, so that a rejected job costs no upload. */
    auto request = fedmq_begin_message("check");
    fedmq_put_text(&request, "settings", settings);
    if (!fedmq_rpc_command(&self->rpc, &request, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (!fedmq_name_check(models[i].name, "model name", err))
            return false;
        auto response = fedmq_rpc_put_model(&self->rpc, models[i].params, 0, nullptr, err);
        handles[i] = read_handle(response, err);
        if (handles[i] == 0)
            return fedmq_wrap(err, "model \"%s\"", models[i].name);
    }
    request = fedmq_begin_message("submit");
    fedmq_put_text(&request, "settings", settings);
    fedmq_put_list(&request, "models");
    for (size_t i = 0; i < count; i++) {
        fedmq_put_map(&request, nullptr);
        fedmq_put_text(&request, "name", models[i].name);
        fedmq_put_uint(&request, "model", handles[i]);
        fedmq_put_end(&request);
    }
    fedmq_put_end(&request);
    return fedmq_rpc_command(&self->rpc, &request, err);
}

bool fedmq_admin_submit(fedmq_admin_t *self, const char *settings,
                        const fedmq_named_params_t *models, size_t model_count, fedmq_error_t *err)
{
    if (!lock_connection(self, false, err))
        return false;
    FEDMQ_AUTO_FREE uint64_t *handles = fedmq_alloc(model_count, sizeof *handles);
    bool is_submitted = submit_job(self, settings, models, model_count, handles, err);
    release_handles(self, handles, model_count);
    fedmq_client_connection_unlock(&self->rpc.connection);
    return is_submitted;
}

/* Appends `suffix` to *text_p. Either may be nullptr. */
static void append_text(char **text_p, const char *suffix)
{
    FEDMQ_AUTO_FREE char *prefix = *text_p;
    *text_p = fedmq_format("%s%s", prefix ?: "", suffix ?: "");
}

/* False at the end of the history; `err` then has the job's result. *fragments holds the start of a
 * line that is longer than a message, or nullptr. */
static bool read_history(fedmq_value_t fields, char **fragments, bool follow,
                         fedmq_history_fn *on_line, void *user, fedmq_error_t *err)
{
    const char *fragment = fedmq_get_text(fields, "fragment");
    append_text(fragments, fragment ?: fedmq_get_text(fields, "lines"));
    if (fragment)
        return true;
    FEDMQ_AUTO_FREE char *text = FEDMQ_TAKE(fragments);
    char *lines = text;
    bool has_lines = *lines != '\0';
    for (char *line; (line = strsep(&lines, "\n"));)
        if (*line && on_line)
            on_line(line, user);
    *err = (fedmq_error_t){};
    fedmq_value_t result = fedmq_get_field(fields, "ending");
    if (follow && result.object)
        fedmq_get_success(result, err);
    return !result.object && (follow || has_lines);
}

bool fedmq_admin_history(fedmq_admin_t *self, const char *job, bool follow,
                         fedmq_history_fn *on_line, void *user, fedmq_error_t *err)
{
    if (!fedmq_name_check(job, "job name", err))
        return false;
    uint64_t offset = 0;
    FEDMQ_AUTO_FREE char *fragments = nullptr;
    for (bool has_more = true, is_first = true; has_more; is_first = false) {
        if (!lock_connection(self, follow && !is_first, err))
            break;
        fedmq_message_builder_t request = begin_job_request("history", job);
        fedmq_put_uint(&request, "offset", offset);
        fedmq_put_uint(&request, "skip", fragments ? strlen(fragments) : 0);
        fedmq_put_flag(&request, "follow", follow);
        auto response = fedmq_rpc_call(&self->rpc, &request, err);
        fedmq_client_connection_unlock(&self->rpc.connection);
        if (response) {
            offset = fedmq_get_uint(response->message.fields, "offset");
            has_more =
                read_history(response->message.fields, &fragments, follow, on_line, user, err);
        } else {
            has_more =
                follow && err->code == FEDMQ_RESTARTED && !self->rpc.connection.is_in_process;
            free(FEDMQ_TAKE(&fragments));
        }
        fedmq_received_message_destroy(&response);
    }
    return err->code == FEDMQ_OK;
}

static bool run_job_command(fedmq_admin_t *self, const char *type, const char *job,
                            fedmq_error_t *err)
{
    if (!fedmq_name_check(job, "job name", err))
        return false;
    auto request = begin_job_request(type, job);
    return fedmq_admin_request(self, &request, err);
}

bool fedmq_admin_abort(fedmq_admin_t *self, const char *job, fedmq_error_t *err)
{
    return run_job_command(self, "abort", job, err);
}

bool fedmq_admin_resume(fedmq_admin_t *self, const char *job, fedmq_error_t *err)
{
    return run_job_command(self, "resume", job, err);
}

bool fedmq_admin_delete(fedmq_admin_t *self, const char *job, fedmq_error_t *err)
{
    return run_job_command(self, "delete", job, err);
}

fedmq_params_t *fedmq_admin_fetch(fedmq_admin_t *self, const char *job, const char *name,
                                  fedmq_error_t *err)
{
    if (!fedmq_name_check(job, "job name", err) ||
        (name && !fedmq_name_check(name, "model name", err)) || !lock_connection(self, false, err))
        return nullptr;
    fedmq_message_builder_t load = begin_job_request("load", job);
    fedmq_put_text(&load, "name", name);
    auto response = fedmq_rpc_call(&self->rpc, &load, err);
    char *warning = response ? fedmq_get_text(response->message.fields, "warning") : nullptr;
    if (warning && self->options.log)
        self->options.log(FEDMQ_LOG_WARNING, fedmq_sanitize_text(warning), self->options.user);
    uint64_t handle = read_handle(response, err);
    fedmq_params_t *params = handle ? fedmq_rpc_get_model(&self->rpc, handle, err) : nullptr;
    release_handles(self, &handle, 1);
    fedmq_client_connection_unlock(&self->rpc.connection);
    return params;
}
