#include "cli/kuscia/plan.h"

#include "broker/controllers/run.h"
#include "common/alloc.h"

#include <string.h>

#define SETTINGS "task_input_config"
#define DEFAULT_MODEL "initial.safetensors"

static bool has_broker_role(const fedmq_kuscia_party_t *party)
{
    return strcasecmp(party->role, "server") == 0 || strcasecmp(party->role, "broker") == 0;
}

/* Among the parties that the "broker" setting allows, prefers a broker role, then the first. */
static bool choose_broker(fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                          fedmq_error_t *err)
{
    static const fedmq_key_t key = {.name = "broker", .kind = FEDMQ_KIND_TEXT};
    fedmq_schema_coerce(&(fedmq_schema_t){.keys = &key, .key_count = 1}, task->settings);
    const json_t *setting = json_object_get(task->settings, "broker");
    const char *name = json_is_string(setting) ? json_string_value(setting) : "";
    for (size_t i = 0; i < task->party_count; i++) {
        const fedmq_kuscia_party_t *party = &task->parties[i];
        if (setting && strcmp(party->name, name) != 0)
            continue;
        if (self->broker && has_broker_role(self->broker) && has_broker_role(party))
            return fedmq_fail(err, FEDMQ_INVALID,
                              "parties[].role makes both %s and %s the broker; choose one with "
                              "\"broker\" in " SETTINGS,
                              self->broker->name, party->name);
        if (!self->broker || has_broker_role(party))
            self->broker = party;
    }
    if (!self->broker)
        fedmq_fail(err, FEDMQ_INVALID, SETTINGS ": broker must name a party, such as %s",
                   task->parties[0].name);
    return self->broker != nullptr;
}

/* If the broker's party has a second pod, that pod runs its site. */
static bool has_separate_site_pod(const fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                                  const fedmq_kuscia_party_t *party)
{
    return party == self->broker && fedmq_kuscia_find_other_role(task, party);
}

static bool check_pods(const fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                       fedmq_error_t *err)
{
    const char *previous = "";
    for (size_t i = 0; i < task->party_count; i++) {
        const fedmq_kuscia_party_t *party = &task->parties[i];
        /* Kuscia may give a second replica the first replica's file, including its index. */
        if (party->replica_count > 1 && strcmp(party->name, task->own->name) == 0)
            return fedmq_fail(
                err, FEDMQ_INVALID,
                "parties[].services[].endpoints has %zu for the port " FEDMQ_KUSCIA_PORT
                " of %s; set replicas to 1",
                party->replica_count, party->name);
        if (party == self->broker)
            continue;
        if (strcmp(party->name, previous) == 0)
            return fedmq_fail(err, FEDMQ_INVALID,
                              "parties has %s in two roles, but a party can be only one site",
                              party->name);
        previous = party->name;
    }
    return true;
}

static json_t *get_default_sites(const fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                                 bool has_command)
{
    json_t *names = json_array();
    for (size_t i = 0; i < task->party_count; i++) {
        const fedmq_kuscia_party_t *party = &task->parties[i];
        bool is_broker_only = has_broker_role(party) || has_separate_site_pod(self, task, party) ||
                              (party == self->broker && self->is_broker && !has_command);
        if (!is_broker_only)
            json_array_append_new(names, json_string(party->name));
    }
    return names;
}

static bool is_unset(const json_t *job, const char *key)
{
    const json_t *value = json_object_get(job, key);
    return !value || json_is_null(value);
}

/* Takes ownership of `value`. */
static void set_default(json_t *job, const char *key, json_t *value)
{
    if (is_unset(job, key))
        json_object_set(job, key, value);
    json_decref(value);
}

static json_t *build_job_settings(const fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                                  bool has_command)
{
    json_t *job = json_deep_copy(task->settings);
    json_object_del(job, "broker");
    fedmq_schema_coerce(&fedmq_settings_schema, job);
    set_default(job, "name", json_string(task->id));
    set_default(job, "sites", get_default_sites(self, task, has_command));
    const json_t *sites = json_object_get(job, "sites");
    set_default(job, "min_sites",
                json_integer(json_array_size(sites) ? (json_int_t)json_array_size(sites) : 1));
    const char *workflow = json_string_value(json_object_get(job, "workflow"));
    if (is_unset(job, "models") && !json_is_true(json_object_get(job, "allow_empty_model")) &&
        (!workflow || strcmp(workflow, "collective") != 0))
        set_default(job, "model", json_string(DEFAULT_MODEL));
    return job;
}

static int compare_name_to_party(const void *name, const void *party)
{
    return strcmp(name, ((const fedmq_kuscia_party_t *)party)->name);
}

static bool assign_site_role(fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                             fedmq_error_t *err)
{
    const fedmq_texts_t *sites = &self->job.settings.sites;
    for (size_t i = 0; i < sites->count; i++) {
        if (!bsearch(sites->items[i], task->parties, task->party_count, sizeof *task->parties,
                     compare_name_to_party))
            return fedmq_fail(err, FEDMQ_INVALID, SETTINGS ": sites has %s, which is not a party",
                              sites->items[i]);
        self->is_site |= strcmp(sites->items[i], task->own->name) == 0 &&
                         !has_separate_site_pod(self, task, task->own);
    }
    return sites->count || fedmq_fail(err, FEDMQ_INVALID, "parties has no site, only the broker");
}

static size_t count_optional_sites(const fedmq_settings_t *settings)
{
    size_t count = settings->sites.count;
    return settings->features & FEDMQ_FEATURE_COLLECTIVE
               ? 0
               : count - FEDMQ_MIN(count, fedmq_get_quorum(settings, 0));
}

bool fedmq_kuscia_plan_init(fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                            bool has_command, fedmq_error_t *err)
{
    *self = (fedmq_kuscia_plan_t){};
    if (!choose_broker(self, task, err) || !check_pods(self, task, err))
        return false;
    self->is_broker = task->own == self->broker;
    self->is_tunnelled = self->broker->endpoint.port == FEDMQ_KUSCIA_GATEWAY_PORT;
    if (!fedmq_job_file_adopt(&self->job, SETTINGS, build_job_settings(self, task, has_command),
                              err) ||
        !assign_site_role(self, task, err))
        return false;
    self->min_reserved_members = task->party_count - count_optional_sites(&self->job.settings);
    return true;
}
