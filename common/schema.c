#include "common/schema.h"

#include "common/alloc.h"
#include "common/text.h"
#include "common/yaml_scalar.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <string.h>

constexpr double MAX_EXACT_INTEGER = 0x1p53;
constexpr size_t JSON_FLAGS = JSON_COMPACT | JSON_ENCODE_ANY;

typedef struct {
    const char *name;
    double factor;
} unit_t;

/* The first unit of each table applies to a number without a suffix. */
static const unit_t plain_units[] = {{"", 1}, {}};
static const unit_t time_units[] = {
    {"", 1e3},    {"ms", 1},   {"s", 1e3},   {"sec", 1e3}, {"m", 6e4},
    {"min", 6e4}, {"h", 36e5}, {"d", 864e5}, {},
};
static const unit_t size_units[] = {
    {"", 1},        {"B", 1},        {"k", 1e3},  {"kB", 1e3},
    {"Ki", 0x1p10}, {"KiB", 0x1p10}, {"M", 1e6},  {"MB", 1e6},
    {"Mi", 0x1p20}, {"MiB", 0x1p20}, {"G", 1e9},  {"GB", 1e9},
    {"Gi", 0x1p30}, {"GiB", 0x1p30}, {"T", 1e12}, {"TB", 1e12},
    {"Ti", 0x1p40}, {"TiB", 0x1p40}, {},
};

static const struct {
    const char *description;
    const unit_t *units;
    const char *field_unit;
} kinds[] = {
    [FEDMQ_KIND_TEXT] = {.description = "text"},
    [FEDMQ_KIND_TEXTS] = {.description = "a list of texts, such as [a, b]"},
    [FEDMQ_KIND_TEXT_MAP] = {.description = "names with a text each, such as {a: x, b: y}"},
    [FEDMQ_KIND_OBJECT] = {.description = "names with a value each, such as {a: 0.5}"},
    [FEDMQ_KIND_FLAG] = {.description = "true or false"},
    [FEDMQ_KIND_NUMBER] = {"a number", plain_units, ""},
    [FEDMQ_KIND_COUNT] = {"a whole number", plain_units, ""},
    [FEDMQ_KIND_DURATION] = {"a duration such as 500ms, 30s, 10m or 1.5h", time_units, " ms"},
    [FEDMQ_KIND_SIZE] = {"a size such as 512MiB or 2GB", size_units, " bytes"},
    [FEDMQ_KIND_ANY] = {},
};

json_t *fedmq_json_parse(const char *text, const char *subject, fedmq_error_t *err)
{
    if (strlen(text) > FEDMQ_MAX_JSON_BYTES)
        return fedmq_reject_null(err, "%s are larger than %d bytes as JSON", subject,
                                 FEDMQ_MAX_JSON_BYTES);
    json_error_t parse_error;
    json_t *json = json_loads(text, JSON_REJECT_DUPLICATES, &parse_error);
    if (!json)
        fedmq_reject(err, "%s are not JSON: %s", subject, fedmq_sanitize_text(parse_error.text));
    return json;
}

char *fedmq_json_format(const json_t *value)
{
    char *text = json_dumps(value, JSON_FLAGS | JSON_REAL_PRECISION(DBL_DIG));
    json_auto_t *reparsed = json_loads(text, JSON_DECODE_ANY, nullptr);
    if (json_equal(value, reparsed))
        return text;
    free(text);
    return json_dumps(value, JSON_FLAGS);
}

/* ---- Values -------------------------------------------------------------------------------- */

static bool reject_value(const fedmq_key_t *key, const json_t *value, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *given = fedmq_json_format(value);
    return fedmq_reject(err, "%s must be %s%s%s, not %.80s", key->name,
                        kinds[key->kind].description, key->keyword ? " or " : "",
                        key->keyword ?: "", given);
}

/* Sums terms, as in "1h30m". Returns NaN if `text` has another format. */
static double parse_quantity(const char *text, const unit_t *units)
{
    double sum = 0;
    for (bool is_first = true; is_first || *text; is_first = false) {
        char *name;
        double number = strtod(text, &name);
        if (name == text || (!is_first && !isdigit((unsigned char)*text)))
            return NAN;
        name += strspn(name, " ");
        size_t length = strcspn(name, "0123456789 ");
        const unit_t *unit = units;
        while (unit->name &&
               (strlen(unit->name) != length || strncasecmp(unit->name, name, length) != 0))
            unit++;
        if (!unit->name || (length == 0 && (!is_first || *name)))
            return NAN;
        sum += number * unit->factor;
        text = name + length + strspn(name + length, " ");
    }
    return sum;
}

static bool read_quantity(const fedmq_key_t *key, json_t *object, void *field, fedmq_error_t *err)
{
    const json_t *value = json_object_get(object, key->name);
    if (key->keyword && json_is_string(value) &&
        !strcasecmp(json_string_value(value), key->keyword)) {
        *(uint64_t *)field = key->keyword_value;
        return true;
    }
    const unit_t *units = kinds[key->kind].units;
    double quantity = json_is_number(value) ? json_number_value(value) * units->factor : NAN;
    if (json_is_string(value) && units != plain_units)
        quantity = parse_quantity(json_string_value(value), units);
    if (isnan(quantity) || (key->kind == FEDMQ_KIND_COUNT && quantity != floor(quantity)))
        return reject_value(key, value, err);
    double max = key->max > 0 ? key->max : MAX_EXACT_INTEGER;
    bool is_low = quantity < key->min;
    if (is_low || quantity > max)
        return fedmq_reject(err, "%s must be at %s %.16g%s", key->name, is_low ? "least" : "most",
                            is_low ? key->min : max, kinds[key->kind].field_unit);
    if (key->kind == FEDMQ_KIND_NUMBER) {
        *(double *)field = quantity;
        json_object_set_new(object, key->name, json_real(quantity));
        return true;
    }
    /* A positive value never rounds to 0, which often means "none". */
    double rounded = quantity > 0 ? fmax(round(quantity), 1) : 0;
    *(uint64_t *)field = (uint64_t)rounded;
    json_object_set_new(object, key->name,
                        key->kind == FEDMQ_KIND_DURATION ? json_real(rounded / time_units->factor)
                                                         : json_integer((json_int_t)rounded));
    return true;
}

static bool is_text(const json_t *value)
{
    return json_string_length(value) > 0;
}

static bool read_texts(const json_t *value, bool allows_empty, fedmq_texts_t *texts)
{
    texts->count = json_is_array(value) ? json_array_size(value) : 1;
    texts->items = fedmq_alloc(texts->count, sizeof *texts->items);
    for (size_t i = 0; i < texts->count; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (!is_text(item))
            return false;
        texts->items[i] = json_string_value(item);
    }
    return texts->count > 0 || allows_empty;
}

static bool is_text_map(json_t *value)
{
    const char *name;
    json_t *item;
    json_object_foreach (value, name, item)
        if (!is_text(item))
            return false;
    return json_object_size(value) > 0;
}

// NOLINTNEXTLINE(misc-no-recursion): `depth` bounds the recursion.
static bool fits_depth(json_t *value, int depth)
{
    if (depth == 0)
        return !json_is_object(value) && !json_is_array(value);
    const char *name;
    size_t index;
    json_t *item;
    json_object_foreach (value, name, item)
        if (!fits_depth(item, depth - 1))
            return false;
    json_array_foreach (value, index, item)
        if (!fits_depth(item, depth - 1))
            return false;
    return true;
}

static bool read_value(const fedmq_key_t *key, json_t *object, void *field, fedmq_error_t *err)
{
    json_t *value = json_object_get(object, key->name);
    if (!value)
        return !key->is_required || fedmq_reject(err, "%s is missing", key->name);
    if (!fits_depth(value, FEDMQ_MAX_NESTING - 1))
        return fedmq_reject(err, "%s nests deeper than %d levels", key->name,
                            FEDMQ_MAX_NESTING - 1);
    switch (key->kind) {
    case FEDMQ_KIND_TEXT:
        *(const char **)field = json_string_value(value);
        return is_text(value) || reject_value(key, value, err);
    case FEDMQ_KIND_TEXTS:
        return read_texts(value, key->allows_empty, field) || reject_value(key, value, err);
    case FEDMQ_KIND_TEXT_MAP:
        *(json_t **)field = value;
        return is_text_map(value) || reject_value(key, value, err);
    case FEDMQ_KIND_OBJECT:
        *(json_t **)field = value;
        return json_is_object(value) || reject_value(key, value, err);
    case FEDMQ_KIND_FLAG:
        *(bool *)field = json_is_true(value);
        return json_is_boolean(value) || reject_value(key, value, err);
    case FEDMQ_KIND_ANY:
        return true;
    default:
        return read_quantity(key, object, field, err);
    }
}

/* ---- Coercion ------------------------------------------------------------------------------ */

/* A new reference: to the text form of a number or a boolean, otherwise to `value`. */
static json_t *coerce_to_text(json_t *value)
{
    if (!json_is_number(value) && !json_is_boolean(value))
        return json_incref(value);
    FEDMQ_AUTO_FREE char *formatted = fedmq_json_format(value);
    return json_string(formatted);
}

/* A collection is copied, since a YAML alias may share it with another key. */
static json_t *coerce_to_texts(json_t *value)
{
    if (!json_is_array(value) && !json_is_object(value))
        return coerce_to_text(value);
    json_t *copy = json_copy(value), *item;
    const char *name;
    size_t index;
    json_array_foreach (value, index, item)
        json_array_set_new(copy, index, coerce_to_text(item));
    json_object_foreach (value, name, item)
        json_object_set_new(copy, name, coerce_to_text(item));
    return copy;
}

/* An equal value is not replaced, since a previous read may have borrowed it. An empty text, as
 * from a template's unset variable, is left for read_value to reject. */
static void coerce_key(const fedmq_key_t *key, json_t *object)
{
    json_t *given = json_object_get(object, key->name), *value = nullptr;
    if (key->kind == FEDMQ_KIND_TEXT || key->kind == FEDMQ_KIND_TEXTS ||
        key->kind == FEDMQ_KIND_TEXT_MAP)
        value = coerce_to_texts(given);
    else if (json_is_string(given) && (key->kind == FEDMQ_KIND_FLAG || kinds[key->kind].units))
        value = fedmq_yaml_scalar_parse(json_string_value(given), &(fedmq_error_t){});
    if (value && !json_is_null(value) && !json_equal(value, given))
        json_object_set(object, key->name, value);
    json_decref(value);
}

void fedmq_schema_coerce(const fedmq_schema_t *self, json_t *object)
{
    for (size_t i = 0; i < self->key_count; i++)
        coerce_key(&self->keys[i], object);
}

/* ---- Keys ---------------------------------------------------------------------------------- */

const fedmq_key_t *fedmq_schema_find(const fedmq_schema_t *self, const char *name)
{
    for (size_t i = 0; i < self->key_count; i++)
        if (strcmp(self->keys[i].name, name) == 0)
            return &self->keys[i];
    return nullptr;
}

/* Edit distance in which a substitution costs a deletion plus an insertion, so "num_rounds" is near
 * "rounds". Only the first FEDMQ_MAX_NAME_BYTES of `typed` count. */
static size_t get_edit_distance(const char *typed, const char *known)
{
    size_t row[FEDMQ_MAX_NAME_BYTES + 1];
    size_t length = strnlen(typed, FEDMQ_MAX_NAME_BYTES);
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (; *known; known++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t above = row[i];
            bool is_same = tolower((unsigned char)typed[i - 1]) == *known;
            row[i] = is_same ? diagonal : FEDMQ_MIN(above, row[i - 1]) + 1;
            diagonal = above;
        }
    }
    return row[length];
}

static bool reject_unknown_key(const fedmq_schema_t *self, const char *name, fedmq_error_t *err)
{
    const char *nearest = "version";
    double min_distance = INFINITY;
    for (size_t i = 0; i < self->key_count; i++) {
        const char *known = self->keys[i].name;
        /* Relative, or the shortest key would be nearest to every dissimilar name. */
        double distance =
            (double)get_edit_distance(name, known) / (double)(strlen(name) + strlen(known));
        if (distance < min_distance) {
            min_distance = distance;
            nearest = known;
        }
    }
    return fedmq_reject(err, "unknown key \"%.80s\"; the nearest known key is \"%s\"", name,
                        nearest);
}

/* Runs first: a newer format's keys would otherwise be reported as unknown. */
static bool read_version(const fedmq_schema_t *self, json_t *object, fedmq_error_t *err)
{
    static const fedmq_key_t key = {.name = "version", .kind = FEDMQ_KIND_COUNT, .min = 1};
    uint64_t version = 1;
    coerce_key(&key, object);
    if (!read_value(&key, object, &version, err))
        return false;
    json_object_del(object, key.name);
    return version <= (uint64_t)self->version ||
           fedmq_reject(err,
                        "this is format version %.0f, and this fedmq reads version %d; upgrade it",
                        (double)version, self->version);
}

bool fedmq_schema_read(const fedmq_schema_t *self, json_t *object, void *target,
                       const char **invalid_key, fedmq_error_t *err)
{
    *invalid_key = "version";
    if (!json_is_object(object))
        return fedmq_reject(err, "expected keys with a value each");
    if (!read_version(self, object, err))
        return false;
    json_t *value;
    json_object_foreach (object, *invalid_key, value)
        if (!fedmq_schema_find(self, *invalid_key))
            return reject_unknown_key(self, *invalid_key, err);
    fedmq_schema_coerce(self, object);
    for (const fedmq_key_t *key = self->keys; key < self->keys + self->key_count; key++) {
        *invalid_key = key->name;
        if (json_is_null(json_object_get(object, key->name)))
            json_object_del(object, key->name);
        if (!read_value(key, object, (char *)target + key->offset, err))
            return false;
    }
    return true;
}

bool fedmq_conflicts_check(const fedmq_conflict_t *conflicts, size_t count,
                           const char **invalid_key, fedmq_error_t *err)
{
    for (const fedmq_conflict_t *conflict = conflicts; conflict < conflicts + count; conflict++) {
        *invalid_key = conflict->key;
        if (conflict->is_present)
            return fedmq_reject(err, "%s %s", conflict->key, conflict->message);
    }
    return true;
}
