/* A kit is ZPL text in the format of a czmq secret certificate. It is parsed here because libfedmq
 * does not link czmq, which neither validates nor wipes keys. No error quotes a kit's text: any
 * part of a corrupt kit may be the secret. */
#include "common/kit.h"

#include "common/alloc.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#define BLANKS " \t\r"

enum {
    KIT_VERSION = 1,
    MAX_KIT_BYTES = 16 << 10,
    KEY_TEXT_BYTES = FEDMQ_KEY_BYTES * 5 / 4,
};

typedef enum {
    VERSION,
    NAME,
    ROLE,
    ADDRESS,
    BROKER_KEY,
    PUBLIC_KEY,
    SECRET_KEY,
    JOBS,
    SIGNING_KEY,
    FIELD_COUNT
} field_t;

static const char *const field_names[FIELD_COUNT] = {
    "version",    "name",       "role", "address",     "broker-key",
    "public-key", "secret-key", "jobs", "signing-key",
};

static const char *const role_names[] = {
    [FEDMQ_ROLE_SITE] = "site",
    [FEDMQ_ROLE_ADMIN] = "admin",
    [FEDMQ_ROLE_BROKER] = "broker",
    [FEDMQ_ROLE_LEAF] = "leaf",
    [FEDMQ_ROLE_RESEARCHER] = "researcher",
    [FEDMQ_ROLE_INVITED] = "invited",
};

const char *fedmq_get_role_name(fedmq_role_t role)
{
    return role_names[role];
}

bool fedmq_role_parse(const char *name, fedmq_role_t *role)
{
    for (size_t i = 0; i < FEDMQ_COUNT(role_names); i++) {
        if (strcmp(name, role_names[i]) == 0) {
            *role = (fedmq_role_t)i;
            return true;
        }
    }
    return false;
}

/* ---- Keys and jobs ------------------------------------------------------------------------- */

bool fedmq_is_key(const uint8_t *key)
{
    return !sodium_is_zero(key, FEDMQ_KEY_BYTES);
}

bool fedmq_kit_set_jobs(fedmq_kit_t *kit, const char *patterns, fedmq_error_t *err)
{
    if (!fedmq_text_consists_of(patterns, FEDMQ_NAME_CHARACTERS "*?, ") ||
        strlen(patterns) >= sizeof kit->jobs)
        return fedmq_reject(err,
                            "jobs must be names, with * for any text and commas between them, in "
                            "at most %zu characters",
                            sizeof kit->jobs - 1);
    snprintf(kit->jobs, sizeof kit->jobs, "%s", patterns);
    return true;
}

bool fedmq_matches_job_patterns(const char *patterns, const char *job)
{
    if (!patterns || !*patterns)
        return true;
    char copy[sizeof(fedmq_kit_t){}.jobs], *rest = copy;
    snprintf(copy, sizeof copy, "%s", patterns);
    for (const char *pattern; (pattern = strsep(&rest, ", "));)
        if (*pattern && fnmatch(pattern, job, 0) == 0)
            return true;
    return false;
}

/* ---- Reading ------------------------------------------------------------------------------- */

static char *skip_blanks(char *text)
{
    return text + strspn(text, BLANKS);
}

/* Terminates the value in place; nullptr if it is malformed. An inner '#' is Z85, not a comment. */
static char *parse_value(char *text)
{
    bool is_quoted = *text == '"' || *text == '\'';
    char *value = text + is_quoted;
    char *end = is_quoted ? strchr(value, *text) : value + strcspn(value, BLANKS);
    if (!end)
        return nullptr;
    char next_character = *skip_blanks(end + is_quoted);
    *end = '\0';
    return next_character == '\0' || next_character == '#' ? value : nullptr;
}

/* Field names are unique, so sections and indentation are ignored. Unknown fields are a
 * certificate's optional metadata. */
static bool parse_line(char *line, const char *values[FIELD_COUNT], fedmq_error_t *err)
{
    char *name = skip_blanks(line);
    char *name_end = name + strcspn(name, BLANKS "=#");
    char *equals = skip_blanks(name_end);
    if (*equals != '=')
        return true;
    *name_end = '\0';
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        if (strcmp(name, field_names[i]) != 0)
            continue;
        if (values[i])
            return fedmq_reject(err, "%s is given twice", field_names[i]);
        values[i] = parse_value(skip_blanks(equals + 1));
        if (!values[i])
            return fedmq_reject(err, "expected %s = \"...\"", field_names[i]);
    }
    return true;
}

static bool reject_field(field_t field, fedmq_error_t *err)
{
    return fedmq_reject(err, "%s is corrupt; copy the kit again", field_names[field]);
}

static bool decode_key(const char *const values[FIELD_COUNT], field_t field, uint8_t *key,
                       fedmq_error_t *err)
{
    return (strlen(values[field]) == KEY_TEXT_BYTES && zmq_z85_decode(key, values[field])) ||
           reject_field(field, err);
}

static bool check_version(const char *text, fedmq_error_t *err)
{
    if (!text)
        return fedmq_reject(err,
                            "not a kit; `fedmq init` writes them as admin.kit and sites/NAME.kit");
    unsigned long version =
        fedmq_text_consists_of(text, FEDMQ_DIGITS) ? strtoul(text, nullptr, 10) : 0;
    if (version > KIT_VERSION)
        return fedmq_reject(err,
                            "found format version %lu, and this fedmq reads version %d; upgrade it",
                            version, KIT_VERSION);
    return version == KIT_VERSION || reject_field(VERSION, err);
}

static bool decode_fields(const char *const values[FIELD_COUNT], fedmq_kit_t *kit,
                          fedmq_error_t *err)
{
    if (!check_version(values[VERSION], err))
        return false;
    for (size_t i = 0; i < JOBS; i++)
        if (!values[i])
            return fedmq_reject(err, "the file has no %s; copy the whole kit again",
                                field_names[i]);
    if (!fedmq_name_check(values[NAME], "name", err))
        return reject_field(NAME, err);
    snprintf(kit->name, sizeof kit->name, "%s", values[NAME]);
    if (!fedmq_role_parse(values[ROLE], &kit->role))
        return reject_field(ROLE, err);
    if (!fedmq_address_parse_remote(values[ADDRESS], &kit->address, err))
        return fedmq_reject(err, "address must be HOST:PORT or a URL");
    if (!decode_key(values, BROKER_KEY, kit->broker_key, err) ||
        !decode_key(values, PUBLIC_KEY, kit->public_key, err) ||
        !decode_key(values, SECRET_KEY, kit->secret_key, err) ||
        (values[JOBS] && !fedmq_kit_set_jobs(kit, values[JOBS], err)) ||
        (values[SIGNING_KEY] && !decode_key(values, SIGNING_KEY, kit->signing_key, err)))
        return false;
    uint8_t derived_key[FEDMQ_KEY_BYTES];
    if (crypto_scalarmult_base(derived_key, kit->secret_key) != 0 ||
        sodium_memcmp(derived_key, kit->public_key, sizeof derived_key) != 0)
        return fedmq_reject(err, "public-key does not belong to secret-key; copy the kit again");
    return true;
}

static bool parse_kit(char *text, size_t bytes, fedmq_kit_t *kit, fedmq_error_t *err)
{
    if (bytes > MAX_KIT_BYTES || strlen(text) != bytes)
        return fedmq_reject(err, "not a kit, which is a few lines of UTF-8 text");
    if (strncmp(text, FEDMQ_BYTE_ORDER_MARK, strlen(FEDMQ_BYTE_ORDER_MARK)) == 0)
        text += strlen(FEDMQ_BYTE_ORDER_MARK);
    const char *values[FIELD_COUNT] = {};
    for (size_t line_number = 1; text; line_number++)
        if (!parse_line(strsep(&text, "\n"), values, err))
            return fedmq_wrap(err, "line %zu", line_number);
    return decode_fields(values, kit, err);
}

/* Unbuffered, so that no copy of the secret is left in the heap. */
static FILE *open_unbuffered(const char *path, int flags, const char *mode)
{
    int descriptor = open(path, flags | O_CLOEXEC, 0600);
    FILE *file = descriptor < 0 ? nullptr : fdopen(descriptor, mode);
    if (file)
        setvbuf(file, nullptr, _IONBF, 0);
    else if (descriptor >= 0)
        close(descriptor);
    return file;
}

bool fedmq_kit_load(const char *path, fedmq_kit_t *kit, fedmq_error_t *err)
{
    FILE *file = open_unbuffered(path, O_RDONLY, "r");
    if (!file)
        return fedmq_fail_errno(err, "cannot open the kit %s", path);
    char text[MAX_KIT_BYTES + 2] = {};
    size_t bytes = fread(text, 1, MAX_KIT_BYTES + 1, file);
    *kit = (fedmq_kit_t){};
    bool ok = ferror(file) ? fedmq_fail_errno(err, "cannot read the kit %s", path)
                           : parse_kit(text, bytes, kit, err) || fedmq_wrap(err, "kit %s", path);
    fclose(file);
    sodium_memzero(text, sizeof text);
    if (!ok)
        sodium_memzero(kit, sizeof *kit);
    return ok;
}

/* ---- Writing ------------------------------------------------------------------------------- */

static bool write_kit(const fedmq_kit_t *kit, FILE *file)
{
    char keys[4][KEY_TEXT_BYTES + 1];
    char text[2048], jobs[sizeof kit->jobs + 16] = "";
    if (kit->jobs[0])
        snprintf(jobs, sizeof jobs, "    jobs = \"%s\"\n", kit->jobs);
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(&kit->address);
    snprintf(text, sizeof text,
             "#   A fedmq kit. Whoever holds this file can act under its name: keep it secret.\n"
             "\n"
             "metadata\n"
             "    version = \"%d\"\n"
             "    name = \"%s\"\n"
             "    role = \"%s\"\n"
             "    address = \"%s\"\n"
             "    broker-key = \"%s\"\n"
             "%scurve\n"
             "    public-key = \"%s\"\n"
             "    secret-key = \"%s\"\n",
             KIT_VERSION, kit->name, fedmq_get_role_name(kit->role), address,
             zmq_z85_encode(keys[0], kit->broker_key, FEDMQ_KEY_BYTES), jobs,
             zmq_z85_encode(keys[1], kit->public_key, FEDMQ_KEY_BYTES),
             zmq_z85_encode(keys[2], kit->secret_key, FEDMQ_KEY_BYTES));
    size_t length = strlen(text);
    if (fedmq_is_key(kit->signing_key))
        snprintf(text + length, sizeof text - length, "secure\n    signing-key = \"%s\"\n",
                 zmq_z85_encode(keys[3], kit->signing_key, FEDMQ_KEY_BYTES));
    bool ok = fputs(text, file) >= 0;
    sodium_memzero(text, sizeof text);
    sodium_memzero(keys, sizeof keys);
    return ok;
}

bool fedmq_kit_save(const fedmq_kit_t *kit, const char *path, fedmq_error_t *err)
{
    FILE *file = open_unbuffered(path, O_WRONLY | O_CREAT | O_EXCL, "w");
    if (!file && errno == EEXIST) // NOLINT(clang-analyzer-unix.Errno): open or fdopen has set errno
        return fedmq_fail(err, FEDMQ_EXISTS, "%s exists already, and a kit is never overwritten",
                          path);
    if (!file)
        return fedmq_fail_errno(err, "cannot create the kit %s", path);
    bool ok = write_kit(kit, file) || fedmq_fail_errno(err, "cannot write the kit %s", path);
    fclose(file);
    if (!ok)
        unlink(path);
    return ok;
}
