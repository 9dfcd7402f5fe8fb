/* Makes a site require secure aggregation. Such a site does not trust the broker, so this command
 * never connects to it. */
#include "cli/command.h"
#include "cli/keys.h"
#include "common/alloc.h"
#include "worker/secure/secure_policy.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>

#define WHITESPACE " \t\r\n"

constexpr uint64_t DEFAULT_MIN_THRESHOLD = 3;

typedef char key_text_t[2 * FEDMQ_KEY_BYTES + 1];

static bool print_public_key(fedmq_kit_t *kit, const char *path, fedmq_error_t *err)
{
    if (!fedmq_is_key(kit->signing_key)) {
        randombytes_buf(kit->signing_key, sizeof kit->signing_key);
        if (!fedmq_kit_replace(nullptr, kit, path, err))
            return false;
        fputs("This kit now requires secure aggregation. Send the line to the other sites, "
              "not through the broker's operator, and pin theirs with `fedmq secure pin`.\n",
              stderr);
    }
    FEDMQ_AUTO(fedmq_secure_policy_destroy) auto self = fedmq_secure_policy_new(kit);
    key_text_t text;
    printf("%s %s\n", kit->name,
           sodium_bin2hex(text, sizeof text, fedmq_secure_policy_get_public_key(self),
                          FEDMQ_KEY_BYTES));
    return true;
}

static bool add_site(fedmq_secure_policy_t *self, const char *name, const char *hex,
                     fedmq_error_t *err)
{
    uint8_t key[FEDMQ_KEY_BYTES];
    key_text_t text;
    if (!hex || strlen(hex) != sizeof text - 1 ||
        sodium_hex2bin(key, sizeof key, hex, sizeof text - 1, nullptr, nullptr, nullptr) != 0 ||
        !crypto_core_ed25519_is_valid_point(key))
        return fedmq_reject(err, "expected a name and a key, as `fedmq secure key` prints them");
    if (!fedmq_name_check(name, "site name", err))
        return false;
    sodium_bin2hex(text, sizeof text, key, sizeof key);
    const char *other_name;
    json_t *other_key;
    json_object_foreach (self->roster, other_name, other_key) {
        bool has_name = strcmp(other_name, name) == 0;
        if (has_name != (strcmp(json_string_value(other_key), text) == 0))
            return has_name ? fedmq_reject(err, "%s has two keys", name)
                            : fedmq_reject(err, "%s has the key of %s", name, other_name);
    }
    json_object_set_new(self->roster, name, json_string(text));
    return true;
}

/* A roster is a concatenation of files, so any line may begin with a byte order mark. */
static bool read_line(fedmq_secure_policy_t *self, char *line, fedmq_error_t *err)
{
    if (strncmp(line, FEDMQ_BYTE_ORDER_MARK, strlen(FEDMQ_BYTE_ORDER_MARK)) == 0)
        line += strlen(FEDMQ_BYTE_ORDER_MARK);
    line[strcspn(line, "#")] = '\0';
    const char *name = strtok_r(line, WHITESPACE, &line),
               *hex = strtok_r(nullptr, WHITESPACE, &line);
    return !name || add_site(self, name, strtok_r(nullptr, WHITESPACE, &line) ? nullptr : hex, err);
}

static bool read_roster(fedmq_secure_policy_t *self, const char *path, fedmq_error_t *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fedmq_fail_errno(err, "cannot open %s", path);
    char line[1024];
    bool ok = true;
    for (size_t line_number = 1; ok && fgets(line, sizeof line, file); line_number++)
        ok = read_line(self, line, err) || fedmq_wrap(err, "%s, line %zu", path, line_number);
    ok = ok && (!ferror(file) || fedmq_fail_errno(err, "cannot read %s", path));
    fclose(file);
    return ok;
}

static bool pin_roster(const fedmq_kit_t *kit, const char *kit_path, char *const *paths,
                       uint64_t min_threshold, fedmq_error_t *err)
{
    if (!fedmq_is_key(kit->signing_key))
        return fedmq_reject(err, "the kit has no signing key; run `fedmq secure key`");
    FEDMQ_AUTO(fedmq_secure_policy_destroy) auto self = fedmq_secure_policy_new(kit);
    key_text_t own_key;
    self->min_threshold = min_threshold;
    bool ok = add_site(self, kit->name,
                       sodium_bin2hex(own_key, sizeof own_key,
                                      fedmq_secure_policy_get_public_key(self), FEDMQ_KEY_BYTES),
                       err);
    for (; ok && *paths; paths++)
        ok = read_roster(self, *paths, err);
    size_t count = json_object_size(self->roster);
    if (ok && count < min_threshold)
        ok = fedmq_reject(err, "the roster has fewer sites (%zu) than --min-threshold (%zu)", count,
                          (size_t)min_threshold);
    ok = ok && fedmq_secure_policy_save(self, kit_path, err);
    if (ok)
        printf("%s has pinned %zu sites, and requires a threshold of at least %zu\n", kit->name,
               count, (size_t)min_threshold);
    return ok;
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    const char *action = arguments->operands[0], *path = fedmq_get_option(arguments, "kit");
    const char *threshold = fedmq_get_option(arguments, "min-threshold");
    bool is_pin = strcmp(action, "pin") == 0;
    if (is_pin ? arguments->operand_count < 2
               : strcmp(action, "key") != 0 || arguments->operand_count > 1 || threshold)
        return fedmq_fail(err, FEDMQ_USAGE, "expected `key` alone, or `pin` with the roster files");
    uint64_t min_threshold = threshold ? strtoull(threshold, nullptr, 10) : DEFAULT_MIN_THRESHOLD;
    if (threshold && (!fedmq_text_consists_of(threshold, FEDMQ_DIGITS) || min_threshold < 2))
        return fedmq_fail(err, FEDMQ_USAGE, "--min-threshold must be an integer of at least 2");

    fedmq_kit_t kit;
    bool ok = fedmq_kit_load(path, &kit, err) &&
              (kit.role == FEDMQ_ROLE_SITE || fedmq_reject(err, "%s is not a site's kit", path)) &&
              (is_pin ? pin_roster(&kit, path, arguments->operands + 1, min_threshold, err)
                      : print_public_key(&kit, path, err));
    sodium_memzero(&kit, sizeof kit);
    return ok;
}

const fedmq_command_t fedmq_secure_command = {
    .name = "secure",
    .usage = "key|pin [FILE...] --kit KIT [--min-threshold N]",
    .summary = "Make a site require secure aggregation with pinned peers",
    .details = "key adds a signing key to the kit, if it has none, and prints the site's name and\n"
               "public key. pin reads these lines of all sites, and stores them in KIT.roster.\n",
    .example = "fedmq secure key --kit oslo.kit > oslo.pub\n"
               "  fedmq secure pin *.pub --kit oslo.kit",
    .options = {{"kit", "KIT", "the site's kit", .variable = "FEDMQ_KIT", .is_required = true},
                {"min-threshold", "N", .help = "the lowest threshold to accept (default: 3)"}},
    .operand_count = {.min = 1, .max = SIZE_MAX},
    .run = run_command,
};
