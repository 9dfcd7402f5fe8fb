#include "cli/kuscia/task.h"

#include "cli/yaml_file.h"
#include "common/alloc.h"

#include <ctype.h>
#include <string.h>

#define PORT_VARIABLE "KUSCIA_PORT_FED_NUMBER"

/* Protobuf's JSON mapping allows lowerCamelCase and snake_case. */
static bool is_spelling_of(const char *key, const char *snake_case)
{
    const char *actual = key;
    for (const char *expected = snake_case; *expected; expected++) {
        int letter = *expected == '_' ? toupper(*++expected) : *expected;
        if (*actual++ != letter)
            return strcmp(key, snake_case) == 0;
    }
    return !*actual;
}

/* Returns the field's key as spelled in `object`, or `name` if the field is absent. */
static const char *find_key(json_t *object, const char *name)
{
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value)
        if (is_spelling_of(key, name) && !json_is_null(value))
            return key;
    return name;
}

static json_t *get_field(json_t *object, const char *name)
{
    json_t *value = json_object_get(object, find_key(object, name));
    return json_is_null(value) ? nullptr : value;
}

static const char *get_text_field(json_t *object, const char *name)
{
    return json_string_value(get_field(object, name)) ?: "";
}

static json_int_t parse_count(const char *text)
{
    return fedmq_text_consists_of(text, FEDMQ_DIGITS) ? strtoll(text, nullptr, 10) : -1;
}

/* Protobuf may omit a zero and quote a number. Returns a negative value for an invalid field. */
static json_int_t get_count_field(json_t *object, const char *name)
{
    const json_t *value = get_field(object, name);
    if (json_is_string(value))
        return parse_count(json_string_value(value));
    return !value || json_is_integer(value) ? json_integer_value(value) : -1;
}

/* Kuscia writes a string that contains JSON. A handwritten config may have the object itself. */
static json_t *parse_embedded_json(json_t *value, fedmq_error_t *err)
{
    if (!value)
        return fedmq_reject_null(err, "the field is missing");
    json_error_t error;
    const char *text = json_string_value(value);
    json_auto_t *document =
        text ? json_loads(text, JSON_REJECT_DUPLICATES, &error) : json_incref(value);
    if (!document)
        return fedmq_reject_null(err, "the embedded JSON is invalid at byte %d: %s", error.position,
                                 error.text);
    if (!json_is_object(document))
        return fedmq_reject_null(err, "the value must be a JSON object");
    return json_incref(document);
}

static json_t *get_endpoints(json_t *party)
{
    size_t i;
    json_t *service;
    json_array_foreach (get_field(party, "services"), i, service)
        if (strcmp(get_text_field(service, "port_name"), FEDMQ_KUSCIA_PORT) == 0)
            return get_field(service, "endpoints");
    return nullptr;
}

static bool read_endpoint(const char *text, fedmq_address_t *endpoint, fedmq_error_t *err)
{
    if (!text || !*text)
        return fedmq_reject(err, "no endpoint for the port " FEDMQ_KUSCIA_PORT);
    if (strpbrk(text, "/*"))
        return fedmq_reject(err, "\"%.300s\" must be HOST or HOST:PORT", text);
    if (!fedmq_address_parse(text, endpoint, err))
        return false;
    if (strlen(text) == strlen(endpoint->host) + (*text == '[' ? strlen("[]") : 0))
        endpoint->port = FEDMQ_KUSCIA_GATEWAY_PORT;
    return true;
}

static bool read_party(json_t *entry, size_t index, fedmq_kuscia_party_t *party, fedmq_error_t *err)
{
    const char *name = get_text_field(entry, "name");
    if (!fedmq_name_check(name, "the party's name", err))
        return fedmq_wrap(err, "parties[%zu].name", index);
    snprintf(party->name, sizeof party->name, "%s", name);
    party->role = get_text_field(entry, "role");
    party->replica_count = json_array_size(get_endpoints(entry));
    const char *first = json_string_value(json_array_get(get_endpoints(entry), 0));
    return read_endpoint(first, &party->endpoint, err) ||
           fedmq_wrap(err, "parties[%zu].services[].endpoints, of %s", index, name);
}

static bool read_index(json_t *cluster, const char *name, const json_t *list, const char *list_name,
                       size_t *index, fedmq_error_t *err)
{
    *index = (size_t)get_count_field(cluster, name);
    return *index < json_array_size(list) ||
           fedmq_reject(err, "%s is out of range: it must be 0 to %zu, an index of %s",
                        find_key(cluster, name), json_array_size(list) - 1, list_name);
}

static int compare_parties(const void *left, const void *right)
{
    const fedmq_kuscia_party_t *a = left, *b = right;
    return strcmp(a->name, b->name) ?: strcmp(a->role, b->role);
}

static bool sort_parties(fedmq_kuscia_task_t *self, fedmq_error_t *err)
{
    qsort(self->parties, self->party_count, sizeof *self->parties, compare_parties);
    for (size_t i = 0; i < self->party_count; i++) {
        const fedmq_kuscia_party_t *party = &self->parties[i];
        if (i && compare_parties(party - 1, party) == 0)
            return fedmq_reject(err, "parties has %s twice, in the same role", party->name);
        if (party->is_own)
            self->own = party;
    }
    return true;
}

static bool read_cluster(fedmq_kuscia_task_t *self, json_t *value, fedmq_error_t *err)
{
    self->cluster = parse_embedded_json(value, err);
    if (!self->cluster)
        return false;
    json_t *entries = get_field(self->cluster, "parties");
    self->party_count = json_array_size(entries);
    if (!self->party_count)
        return fedmq_reject(err, "parties must be a list with at least one party");
    self->parties = fedmq_alloc(self->party_count, sizeof *self->parties);
    for (size_t i = 0; i < self->party_count; i++)
        if (!read_party(json_array_get(entries, i), i, &self->parties[i], err))
            return false;
    size_t own;
    if (!read_index(self->cluster, "self_party_idx", entries, "parties", &own, err))
        return false;
    self->parties[own].is_own = true;
    return read_index(self->cluster, "self_endpoint_idx",
                      get_endpoints(json_array_get(entries, own)), "the own party's endpoints",
                      &(size_t){}, err) &&
           sort_parties(self, err);
}

const fedmq_kuscia_party_t *fedmq_kuscia_find_other_role(const fedmq_kuscia_task_t *self,
                                                         const fedmq_kuscia_party_t *party)
{
    size_t index = (size_t)(party - self->parties);
    for (size_t i = index ? index - 1 : 0; i <= index + 1 && i < self->party_count; i++)
        if (i != index && strcmp(self->parties[i].name, party->name) == 0)
            return &self->parties[i];
    return nullptr;
}

static bool is_port(json_int_t number)
{
    return number >= 1 && number <= UINT16_MAX;
}

static bool read_ports(fedmq_kuscia_task_t *self, json_t *value, fedmq_error_t *err)
{
    json_auto_t *document = parse_embedded_json(value, err);
    if (!document)
        return false;
    size_t i;
    json_t *entry;
    json_array_foreach (get_field(document, "ports"), i, entry) {
        const char *name = get_text_field(entry, "name");
        json_int_t number = get_count_field(entry, "port");
        if (!*name || json_object_get(self->ports, name))
            return fedmq_reject(err, "ports[%zu].name is %s", i,
                                *name ? "that of an earlier port" : "missing");
        if (!is_port(number))
            return fedmq_reject(err, "ports[%zu].port, of %.80s, must be 1 to %d", i, name,
                                UINT16_MAX);
        json_object_set_new(self->ports, name, json_integer(number));
    }
    self->port = (uint16_t)json_integer_value(json_object_get(self->ports, FEDMQ_KUSCIA_PORT));
    return self->port || fedmq_reject(err, "ports has none named " FEDMQ_KUSCIA_PORT
                                           "; declare it in the AppImage");
}

/* Kuscia can give both pods of a party the same file, but the variable is specific to this pod. */
static bool apply_port_variable(fedmq_kuscia_task_t *self, fedmq_error_t *err)
{
    const char *text = fedmq_get_variable(PORT_VARIABLE);
    json_int_t number = text ? parse_count(text) : self->port;
    if (!is_port(number))
        return fedmq_reject(err, PORT_VARIABLE " must be 1 to %d", UINT16_MAX);
    const fedmq_kuscia_party_t *other_role = fedmq_kuscia_find_other_role(self, self->own);
    if (number != self->port && other_role)
        self->own = other_role;
    self->port = (uint16_t)number;
    json_object_set_new(self->ports, FEDMQ_KUSCIA_PORT, json_integer(number));
    return true;
}

static bool read_id(fedmq_kuscia_task_t *self, json_t *value, fedmq_error_t *err)
{
    const char *id = json_string_value(value);
    if (!id)
        return fedmq_reject(err, value ? "the value must be text" : "the field is missing");
    snprintf(self->id, sizeof self->id, "%s", id);
    return fedmq_name_check(id, "the id", err);
}

static bool read_settings(fedmq_kuscia_task_t *self, json_t *value, fedmq_error_t *err)
{
    bool is_empty = !value || (json_is_string(value) && json_string_length(value) == 0);
    self->settings = is_empty ? json_object() : parse_embedded_json(value, err);
    return self->settings != nullptr;
}

static bool read_file(fedmq_kuscia_task_t *self, const fedmq_yaml_file_t *file, fedmq_error_t *err)
{
    json_t *old = get_field(file->root, "task_input_cluster_def");
    json_t *current = get_field(file->root, "task_cluster_def");
    if (old && current && !json_equal(old, current))
        return fedmq_reject(err, "%s: task_cluster_def and task_input_cluster_def differ; keep one",
                            file->path);
    const struct {
        const char *name;
        bool (*read)(fedmq_kuscia_task_t *, json_t *, fedmq_error_t *);
    } fields[] = {
        {"task_id", read_id},
        {"task_input_config", read_settings},
        {old       ? "task_input_cluster_def"
         : current ? "task_cluster_def"
                   : "task_cluster_def (or task_input_cluster_def)",
         read_cluster},
        {"allocated_ports", read_ports},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(fields); i++) {
        if (fields[i].read(self, get_field(file->root, fields[i].name), err))
            continue;
        const char *key = find_key(file->root, fields[i].name);
        fedmq_wrap(err, "%s", key);
        return fedmq_yaml_file_add_context(file, key, err);
    }
    return true;
}

bool fedmq_kuscia_task_load(fedmq_kuscia_task_t *self, const char *path, fedmq_error_t *err)
{
    static const fedmq_key_t text_keys[] = {{.name = "task_id", .kind = FEDMQ_KIND_TEXT},
                                            {.name = "taskId", .kind = FEDMQ_KIND_TEXT}};
    static const fedmq_schema_t schema = {.keys = text_keys, .key_count = FEDMQ_COUNT(text_keys)};
    *self = (fedmq_kuscia_task_t){.ports = json_object()};
    FEDMQ_AUTO(fedmq_yaml_file_close) fedmq_yaml_file_t file;
    return fedmq_yaml_file_load(&file, path, &schema, err) && read_file(self, &file, err) &&
           apply_port_variable(self, err);
}

void fedmq_kuscia_task_close(fedmq_kuscia_task_t *self)
{
    free(self->parties);
    json_decref(self->ports);
    json_decref(self->settings);
    json_decref(self->cluster);
    *self = (fedmq_kuscia_task_t){};
}
