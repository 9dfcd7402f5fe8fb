/* The actions of `fedmq site`. */
#include "cli/client.h"
#include "cli/keys.h"
#include "cli/report.h"
#include "common/alloc.h"
#include "common/invitation.h"

#include <sodium.h>
#include <time.h>

enum { DEFAULT_HOURS = 72, MAX_HOURS = 24 * 365 };

typedef struct {
    fedmq_kit_t kit; /* the name, role and address from the arguments */
    bool has_address;
    double hours;
} enrolment_options_t;

static fedmq_kit_t make_prototype_kit(const enrolment_options_t *enrolment,
                                      const fedmq_admin_t *admin)
{
    fedmq_kit_t kit = enrolment->kit;
    memcpy(kit.broker_key, fedmq_admin_get_kit(admin)->broker_key, sizeof kit.broker_key);
    if (!enrolment->has_address)
        kit.address = fedmq_admin_get_kit(admin)->address;
    return kit;
}

static bool add_identity(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *enrolment,
                         fedmq_error_t *err)
{
    fedmq_kit_t prototype = make_prototype_kit(enrolment, admin);
    const char *output = fedmq_get_option(arguments, "output");
    FEDMQ_AUTO_FREE char *path =
        output ? fedmq_strdup(output) : fedmq_format("%s.kit", prototype.name);
    bool is_added = fedmq_kit_issue(admin, "enrol", &prototype, path, err);
    if (is_added)
        printf("%s is enrolled; its kit is %s\n", prototype.name, path);
    return is_added;
}

static bool invite_identity(fedmq_admin_t *admin, const fedmq_arguments_t *, void *user,
                            fedmq_error_t *err)
{
    const enrolment_options_t *enrolment = user;
    fedmq_kit_t kit = make_prototype_kit(enrolment, admin);
    kit = fedmq_kit_copy_with_new_key(&kit);
    bool is_invited =
        fedmq_kit_register(admin, "invite", &kit, (uint64_t)(enrolment->hours * 3600), err);
    if (is_invited) {
        FEDMQ_AUTO_FREE char *invitation = fedmq_invitation_format(&kit);
        puts(invitation);
        sodium_memzero(invitation, strlen(invitation));
        fprintf(stderr,
                "Send that line to %s in private. It works once, within %g hours:\n"
                "  fedmq join INVITE -o %s.kit\n",
                kit.name, enrolment->hours, kit.name);
    }
    sodium_memzero(&kit, sizeof kit);
    return is_invited;
}

static bool revoke_identity(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                            fedmq_error_t *err)
{
    fedmq_message_builder_t request = fedmq_begin_message("revoke");
    fedmq_put_text(&request, "name", arguments->operands[1]);
    if (!fedmq_admin_request(admin, &request, err))
        return false;
    printf("%s is revoked\n", arguments->operands[1]);
    return true;
}

static json_t *format_expiry(time_t until_s)
{
    char text[64] = "-";
    if (until_s)
        strftime(text, sizeof text, until_s > time(nullptr) ? "until %FT%TZ" : "expired %FT%TZ",
                 gmtime(&until_s));
    return json_string(text);
}

static bool list_identities(fedmq_admin_t *admin, const fedmq_arguments_t *, void *,
                            fedmq_error_t *err)
{
    fedmq_message_builder_t request = fedmq_begin_message("roster");
    FEDMQ_AUTO(fedmq_received_message_destroy) auto reply = fedmq_admin_call(admin, &request, err);
    if (!reply)
        return false;
    json_t *rows = json_pack("[[ssss]]", "NAME", "ROLE", "STATE", "INVITATION");
    fedmq_value_t identities = fedmq_get_field(reply->message.fields, "identities");
    for (size_t i = 0; i < fedmq_as_count(identities); i++) {
        fedmq_value_t identity = fedmq_get_item(identities, i);
        const char *state = fedmq_get_uint(identity, "connections") ? "connected"
                            : fedmq_get_flag(identity, "enrolled")  ? "enrolled"
                                                                    : "invited";
        json_t *expiry = format_expiry((time_t)fedmq_get_uint(identity, "invited_until_s"));
        json_array_append_new(rows,
                              json_pack("[ssso]", fedmq_get_required_text(identity, "name"),
                                        fedmq_get_required_text(identity, "role"), state, expiry));
    }
    fedmq_print_table(rows, "");
    char *warning = fedmq_get_text(reply->message.fields, "warning");
    if (warning)
        fprintf(stderr, "warning: %s\n", fedmq_sanitize_text(warning));
    return true;
}

static bool rotate_key(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                       fedmq_error_t *err)
{
    const char *path = fedmq_get_option(arguments, "kit");
    fedmq_kit_t kit = fedmq_kit_copy_with_new_key(fedmq_admin_get_kit(admin));
    bool is_rotated = fedmq_kit_replace(admin, &kit, path, err);
    sodium_memzero(&kit, sizeof kit);
    if (is_rotated)
        printf("%s has a new key, and copies of the old kit no longer work\n", path);
    return is_rotated;
}

static bool confirm_roster(fedmq_admin_t *admin, const fedmq_arguments_t *, void *,
                           fedmq_error_t *err)
{
    fedmq_message_builder_t request = fedmq_begin_message("confirm_roster");
    if (!fedmq_admin_request(admin, &request, err))
        return false;
    puts("the roster is confirmed, and the broker serves models to everyone in it");
    return true;
}

static bool read_enrolment_options(const fedmq_arguments_t *arguments, enrolment_options_t *self,
                                   fedmq_error_t *err)
{
    const char *name = arguments->operands[1], *role = fedmq_get_option(arguments, "role");
    const char *address = fedmq_get_option(arguments, "address"),
               *hours = fedmq_get_option(arguments, "hours");
    char *rest = "";
    *self = (enrolment_options_t){.has_address = address,
                                  .hours = hours ? strtod(hours, &rest) : DEFAULT_HOURS};
    snprintf(self->kit.name, sizeof self->kit.name, "%s", name);
    if (*rest || !(self->hours > 0 && self->hours <= MAX_HOURS))
        return fedmq_reject(err, "--hours must be a number above 0, up to %d", MAX_HOURS);
    if (role &&
        (!fedmq_role_parse(role, &self->kit.role) || !fedmq_role_can_be_enrolled(self->kit.role)))
        return fedmq_reject(err, "--role must be site, leaf, researcher or admin");
    return fedmq_name_check(name, "the name", err) &&
           (!address || fedmq_address_parse_remote(address, &self->kit.address, err));
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    static const struct {
        const char *name;
        fedmq_admin_fn *handler;
        bool takes_name;
    } actions[] = {{"add", add_identity, true},       {"invite", invite_identity, true},
                   {"revoke", revoke_identity, true}, {"list", list_identities, false},
                   {"rotate", rotate_key, false},     {"confirm", confirm_roster, false}};
    for (size_t i = 0; i < FEDMQ_COUNT(actions); i++) {
        if (strcmp(arguments->operands[0], actions[i].name) != 0)
            continue;
        if (actions[i].takes_name != (arguments->operand_count == 2))
            return fedmq_fail(err, FEDMQ_USAGE,
                              actions[i].takes_name ? "%s needs a name" : "%s takes no name",
                              actions[i].name);
        if (fedmq_get_option(arguments, "output") && actions[i].handler != add_identity)
            return fedmq_fail(err, FEDMQ_USAGE, "--output is only for add");
        enrolment_options_t enrolment;
        if (actions[i].takes_name && !read_enrolment_options(arguments, &enrolment, err))
            return fedmq_fail_option(err, nullptr);
        return fedmq_run_as_admin(arguments, actions[i].handler, &enrolment, err);
    }
    return fedmq_fail(
        err, FEDMQ_USAGE,
        "unknown action \"%s\"; expected add, invite, revoke, list, rotate or confirm",
        arguments->operands[0]);
}

const fedmq_command_t fedmq_site_command = {
    .name = "site",
    .usage = "add|invite|revoke NAME --kit KIT, or list|rotate|confirm --kit KIT",
    .summary = "Enrol, list and revoke sites on a running broker, or replace a kit's key",
    .details = "  add      creates a kit on this machine, to be sent to the site\n"
               "  invite   prints a line for `fedmq join`, which generates the key at the site\n"
               "  revoke   disconnects the site immediately, and invalidates its key\n"
               "  list     shows the enrolled and invited identities\n"
               "  rotate   gives the kit named by --kit a new key; a site runs this itself\n"
               "  confirm  accepts a roster that was restored from a backup\n",
    .example = "fedmq site invite oslo --kit federation/admin.kit > oslo.invite",
    .options = {FEDMQ_KIT_OPTION,
                {"output", "FILE", "where add writes the kit (default: NAME.kit)", .letter = 'o'},
                {"role", "ROLE", .help = "site (the default), leaf, researcher or admin"},
                {"address", "HOST:PORT", .help = "where the site connects (default: as in KIT)"},
                {"hours", "N", .help = "the invitation's lifetime (default: 72)"}},
    .operand_count = {.min = 1, .max = 2},
    .run = run_command,
};
