#include "cli/yaml_file.h"

#include "common/alloc.h"
#include "common/text.h"
#include "common/yaml_scalar.h"

#include <string.h>
#include <yaml.h>

#define MERGE_KEY "<<"
#define NO_BREAK_SPACE "\xC2\xA0"

constexpr int MAX_BYTES = FEDMQ_MAX_JSON_BYTES;

typedef enum { AS_WRITTEN, AS_TEXT, AS_UNQUOTED } scalar_mode_t;

typedef struct {
    const char *text;
    size_t text_bytes;
    const fedmq_schema_t *schema;
    json_t *lines;
    fedmq_error_t *err;
    yaml_parser_t parser;
    yaml_event_t event; /* the current event */
    size_t line;        /* for error messages */
    json_t *anchors;    /* name to [value, expanded bytes, nesting levels] */
    /* With aliases expanded: a few lines of nested aliases can reach gigabytes, or any depth. */
    size_t expanded_bytes;
    int max_depth;
} reader_t;

static bool fail_invalid(reader_t *self, const char *message)
{
    return fedmq_reject(self->err, "%s", message);
}

static bool fail_syntax(reader_t *self)
{
    const yaml_parser_t *parser = &self->parser;
    if (parser->error == YAML_READER_ERROR) {
        self->line = 1;
        for (size_t offset = 0; offset < FEDMQ_MIN(parser->problem_offset, self->text_bytes);
             offset++)
            self->line += self->text[offset] == '\n';
        return fedmq_reject(self->err, "%s; save the file as UTF-8 text", parser->problem);
    }
    self->line = parser->problem_mark.line + 1;
    if (parser->error == YAML_SCANNER_ERROR && *parser->buffer.pointer == '\t')
        return fail_invalid(self, "YAML allows no tab here; indent with spaces");
    if (parser->error == YAML_SCANNER_ERROR && *parser->buffer.pointer == '`')
        return fail_invalid(
            self, "text cannot start with a backtick; remove a Markdown fence, or add quotes");
    if (!parser->context)
        return fedmq_reject(self->err, "bad YAML: %s",
                            parser->problem ? parser->problem : "out of memory");
    return fedmq_reject(self->err, "bad YAML: %s, %s that starts on line %zu", parser->problem,
                        parser->context, parser->context_mark.line + 1);
}

static bool read_event(reader_t *self)
{
    yaml_event_delete(&self->event);
    if (!yaml_parser_parse(&self->parser, &self->event))
        return fail_syntax(self);
    self->line = self->event.start_mark.line + 1;
    /* Text copied from a web page can contain no-break spaces, which YAML treats as letters. */
    return self->event.type != YAML_SCALAR_EVENT ||
           self->event.data.scalar.style != YAML_PLAIN_SCALAR_STYLE ||
           !strstr((const char *)self->event.data.scalar.value, NO_BREAK_SPACE) ||
           fail_invalid(self,
                        "this line has a no-break space; use an ASCII space, or quote the text");
}

static bool check_limits(reader_t *self, size_t bytes, int depth)
{
    self->expanded_bytes += bytes;
    self->max_depth = FEDMQ_MAX(self->max_depth, depth);
    if (depth > FEDMQ_MAX_NESTING)
        return fedmq_reject(self->err, "the value nests deeper than %d levels", FEDMQ_MAX_NESTING);
    return self->expanded_bytes <= MAX_BYTES ||
           fedmq_reject(self->err, "with its aliases expanded, the file is larger than %d bytes",
                        MAX_BYTES);
}

static json_t *read_alias(reader_t *self, int depth)
{
    const char *name = (const char *)self->event.data.alias.anchor;
    json_t *value;
    int bytes;
    int levels;
    if (json_unpack(json_object_get(self->anchors, name), "[oii]", &value, &bytes, &levels) != 0)
        return fedmq_reject_null(
            self->err, "no &%.80s comes before this alias; put text that starts with * in quotes",
            name);
    return check_limits(self, (size_t)bytes, depth + levels) ? json_incref(value) : nullptr;
}

static json_t *read_scalar(reader_t *self, int depth, scalar_mode_t mode)
{
    const char *text = (const char *)self->event.data.scalar.value;
    const char *tag = (const char *)self->event.data.scalar.tag;
    size_t bytes = self->event.data.scalar.length;
    if (!check_limits(self, bytes + 1, depth))
        return nullptr;
    if (!fedmq_text_is_valid(text, bytes)) {
        fail_invalid(self, "the value must be UTF-8 text without NUL");
        return nullptr;
    }
    bool is_text = tag ? strcmp(tag, YAML_STR_TAG) == 0
                       : self->event.data.scalar.style != YAML_PLAIN_SCALAR_STYLE;
    if (mode == AS_TEXT)
        is_text = is_text || !fedmq_yaml_scalar_is_null(text);
    return is_text && mode != AS_UNQUOTED ? json_string(text)
                                          : fedmq_yaml_scalar_parse(text, self->err);
}

static json_t *read_node(reader_t *self, int depth, scalar_mode_t mode);

static bool read_items(reader_t *self, json_t *array, int depth, scalar_mode_t mode)
{
    while (read_event(self)) {
        if (self->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        if (json_array_append_new(array, read_node(self, depth, mode)) != 0)
            return false;
    }
    return false;
}

static scalar_mode_t get_scalar_mode(const fedmq_key_t *key)
{
    if (!key || key->kind == FEDMQ_KIND_OBJECT || key->kind == FEDMQ_KIND_ANY)
        return AS_WRITTEN;
    bool is_text = key->kind == FEDMQ_KIND_TEXT || key->kind == FEDMQ_KIND_TEXTS ||
                   key->kind == FEDMQ_KIND_TEXT_MAP;
    return is_text ? AS_TEXT : AS_UNQUOTED;
}

/* Reads the value of `key`. */
static bool read_pair(reader_t *self, json_t *object, const char *key, bool is_flow_mapping,
                      int depth, scalar_mode_t mode)
{
    if (json_object_get(object, key))
        return fedmq_reject(self->err, "the key \"%.80s\" is given twice", key);
    const fedmq_key_t *schema_key = depth == 1 ? fedmq_schema_find(self->schema, key) : nullptr;
    if (depth == 1) {
        json_object_set_new(self->lines, key, json_integer((json_int_t)self->line));
        mode = strcmp(key, "version") == 0 ? AS_UNQUOTED : get_scalar_mode(schema_key);
    }
    if (!read_event(self))
        return false;
    /* A list of kind FEDMQ_KIND_ANY contains names, so [007] is not [7]. */
    if (schema_key && schema_key->kind == FEDMQ_KIND_ANY &&
        self->event.type == YAML_SEQUENCE_START_EVENT)
        mode = AS_TEXT;
    /* {lr:0.05} and {lr: 0,05} are valid YAML, but define a key without a value. */
    if (is_flow_mapping && self->event.start_mark.index == self->event.end_mark.index &&
        self->event.type == YAML_SCALAR_EVENT)
        return fedmq_reject(
            self->err,
            "\"%.80s\" has no value; write {key: 0.5, other: 1}, with a space after each colon",
            key);
    return json_object_set_new(object, key, read_node(self, depth, mode)) == 0;
}

/* `<<: *defaults` and `<<: [*first, *second]` add the keys that `object` lacks. */
static bool apply_merge_key(reader_t *self, json_t *object)
{
    json_auto_t *sources = json_incref(json_object_get(object, MERGE_KEY));
    json_object_del(object, MERGE_KEY);
    bool ok = !sources || json_is_array(sources) || !json_object_update_missing(object, sources);
    for (size_t i = 0; ok && i < json_array_size(sources); i++)
        ok = json_object_update_missing(object, json_array_get(sources, i)) == 0;
    return ok || fail_invalid(self, "only mappings can be merged with " MERGE_KEY);
}

static bool read_pairs(reader_t *self, json_t *object, int depth, scalar_mode_t mode)
{
    bool is_flow_mapping = self->event.data.mapping_start.style == YAML_FLOW_MAPPING_STYLE;
    bool has_merge_key = false; /* in quotes, as in JSON, it is an ordinary key */
    while (read_event(self)) {
        if (self->event.type == YAML_MAPPING_END_EVENT)
            return !has_merge_key || apply_merge_key(self, object);
        has_merge_key |= self->event.type == YAML_SCALAR_EVENT &&
                         self->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
                         strcmp((char *)self->event.data.scalar.value, MERGE_KEY) == 0;
        json_auto_t *key = read_node(self, depth, AS_TEXT);
        if (key && !json_is_string(key))
            return fail_invalid(self, "a key must be text");
        if (!key || !read_pair(self, object, json_string_value(key), is_flow_mapping, depth, mode))
            return false;
    }
    return false;
}

static json_t *read_collection(reader_t *self, int depth, scalar_mode_t mode)
{
    bool is_list = self->event.type == YAML_SEQUENCE_START_EVENT;
    json_auto_t *value = is_list ? json_array() : json_object();
    bool ok = check_limits(self, 1, depth + 1) &&
              (is_list ? read_items : read_pairs)(self, value, depth + 1, mode);
    return ok ? json_incref(value) : nullptr;
}

static bool check_tag(reader_t *self, const char *tag)
{
    static const char *const supported[] = {YAML_STR_TAG,  YAML_INT_TAG,  YAML_FLOAT_TAG,
                                            YAML_BOOL_TAG, YAML_NULL_TAG, YAML_SEQ_TAG,
                                            YAML_MAP_TAG};
    for (size_t i = 0; tag && i < FEDMQ_COUNT(supported); i++)
        if (strcmp(tag, supported[i]) == 0)
            return true;
    return !tag || fedmq_reject(self->err, "the tag %.80s is not supported", tag);
}

/* Reads the node that starts at self->event. `depth` counts the enclosing collections. */
static json_t *read_node(reader_t *self, int depth, scalar_mode_t mode)
{
    if (self->event.type == YAML_ALIAS_EVENT)
        return read_alias(self, depth);
    /* Scalar, sequence and mapping events all begin with the fields `anchor` and `tag`. */
    if (!check_tag(self, (const char *)self->event.data.scalar.tag))
        return nullptr;
    FEDMQ_AUTO_FREE char *anchor = fedmq_strdup((const char *)self->event.data.scalar.anchor);

    size_t previous_bytes = self->expanded_bytes;
    int previous_max_depth = self->max_depth;
    self->max_depth = depth;
    json_t *value = self->event.type == YAML_SCALAR_EVENT ? read_scalar(self, depth, mode)
                                                          : read_collection(self, depth, mode);
    if (value && anchor)
        json_object_set_new(self->anchors, anchor,
                            json_pack("[Oii]", value, (int)(self->expanded_bytes - previous_bytes),
                                      self->max_depth - depth));
    self->max_depth = FEDMQ_MAX(self->max_depth, previous_max_depth);
    return value;
}

/* Accepts one document. Empty documents, as from an extra `---`, are ignored. */
static bool read_stream(reader_t *self, json_t **root)
{
    while (read_event(self)) {
        if (self->event.type == YAML_STREAM_END_EVENT) {
            *root = *root ? *root : json_object();
            return true;
        }
        if (self->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        if (!read_event(self))
            return false;
        if (self->event.type == YAML_SCALAR_EVENT && self->event.data.scalar.length == 0)
            continue;
        if (*root)
            return fail_invalid(self, "a second document starts here; only one is allowed");
        if (self->event.type == YAML_SCALAR_EVENT &&
            strncmp((const char *)self->event.data.scalar.value, "//", 2) == 0)
            return fail_invalid(self, "a comment starts with #, not with //");
        if (self->event.type != YAML_MAPPING_START_EVENT)
            return fail_invalid(self,
                                "expected lines of `key: value`, with a space after the colon");
        *root = read_node(self, 0, AS_WRITTEN);
        if (!*root)
            return false;
    }
    return false;
}

static bool parse_text(fedmq_yaml_file_t *file, const char *text, size_t bytes,
                       const fedmq_schema_t *schema, fedmq_error_t *err)
{
    reader_t self = {
        .text = text, .text_bytes = bytes, .schema = schema, .lines = file->lines, .err = err};
    if (!yaml_parser_initialize(&self.parser))
        return fedmq_fail_errno(err, "cannot read %s", file->path);
    yaml_parser_set_input_string(&self.parser, (const unsigned char *)text, bytes);
    self.anchors = json_object();
    bool ok =
        read_stream(&self, &file->root) || fedmq_wrap(err, "%s: line %zu", file->path, self.line);
    json_decref(self.anchors);
    yaml_event_delete(&self.event);
    yaml_parser_delete(&self.parser);
    return ok;
}

bool fedmq_yaml_file_load(fedmq_yaml_file_t *self, const char *path, const fedmq_schema_t *schema,
                          fedmq_error_t *err)
{
    *self = (fedmq_yaml_file_t){.path = path, .lines = json_object()};
    FILE *file = fopen(path, "re");
    if (!file)
        return fedmq_fail_errno(err, "cannot open %s", path);
    FEDMQ_AUTO_FREE char *text = fedmq_alloc(MAX_BYTES + 1, 1);
    size_t bytes = fread(text, 1, MAX_BYTES + 1, file);
    bool ok = !ferror(file) || fedmq_fail_errno(err, "cannot read %s", path);
    fclose(file);
    if (!ok)
        return false;
    if (bytes > MAX_BYTES)
        return fedmq_reject(err, "%s is larger than %d bytes", path, MAX_BYTES);
    FEDMQ_AUTO_FREE char *rewritten = fedmq_yaml_rewrite_escapes(text, &bytes);
    return parse_text(self, rewritten, bytes, schema, err);
}

void fedmq_yaml_file_close(fedmq_yaml_file_t *self)
{
    json_decref(self->root);
    json_decref(self->lines);
    *self = (fedmq_yaml_file_t){};
}

bool fedmq_yaml_file_add_context(const fedmq_yaml_file_t *self, const char *key, fedmq_error_t *err)
{
    json_int_t line = json_integer_value(json_object_get(self->lines, key));
    return line ? fedmq_wrap(err, "%s: line %lld", self->path, (long long)line)
                : fedmq_wrap(err, "%s", self->path);
}
