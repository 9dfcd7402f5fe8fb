#include "cli/client.h"
#include "cli/report.h"
#include "common/alloc.h"

#include <string.h>

static json_t *format_transfer(const json_t *site)
{
    uint64_t done = (uint64_t)fedmq_get_json_number(site, "bytes_done");
    uint64_t total = (uint64_t)fedmq_get_json_number(site, "bytes_total");
    return total ? json_sprintf("%s of %s", fedmq_format_byte_count(done).text,
                                fedmq_format_byte_count(total).text)
                 : json_string("-");
}

static void print_sites(const json_t *sites)
{
    json_t *rows = json_pack("[[sssssss]]", "SITE", "LINK", "PHASE", "MOVED", "LAST CONTACT",
                             "CIPHER", "LEFT OUT");
    size_t index;
    const json_t *site;
    json_array_foreach (sites, index, site) {
        json_t *link = json_is_true(json_object_get(site, "connected"))
                           ? json_sprintf("%s lane", fedmq_get_json_text(site, "lane"))
                           : json_string("disconnected");
        json_t *age =
            json_sprintf("%.0f s ago", fedmq_get_json_number(site, "last_contact_seconds"));
        json_t *row =
            json_pack("[sosooss]", fedmq_get_json_text(site, "name"), link,
                      fedmq_get_json_text(site, "phase"), format_transfer(site), age,
                      fedmq_get_json_text(site, "cipher"), fedmq_get_json_text(site, "left_out"));
        json_array_append_new(rows, row);
    }
    fedmq_print_table(rows, "  ");
}

static void print_job(const json_t *job)
{
    char planned[32] = "";
    char saved[48] = "";
    if (json_is_number(json_object_get(job, "rounds")))
        snprintf(planned, sizeof planned, " of %.0f", fedmq_get_json_number(job, "rounds"));
    if (json_is_number(json_object_get(job, "saved_round")))
        snprintf(saved, sizeof saved, ", round %.0f saved",
                 fedmq_get_json_number(job, "saved_round"));
    const char *workflow = fedmq_get_json_text(job, "workflow");
    fedmq_print_line(
        stdout, fedmq_format("%s (%s): %s, %.0f%s rounds done%s", fedmq_get_json_text(job, "name"),
                             *workflow ? workflow : "custom", fedmq_get_json_text(job, "state"),
                             fedmq_get_json_number(job, "round"), planned, saved));
    if (*fedmq_get_json_text(job, "error"))
        fedmq_print_line(stdout, fedmq_format("  error: %s", fedmq_get_json_text(job, "error")));
    if (strcmp(fedmq_get_json_text(job, "state"), "waiting") == 0 &&
        json_object_get(job, "min_sites"))
        printf("  the job starts when min_sites (%.0f) are connected: start the missing sites\n",
               fedmq_get_json_number(job, "min_sites"));
    const json_t *privacy = json_object_get(job, "privacy");
    if (privacy)
        printf("  privacy spent: epsilon %.4g at delta %g\n",
               fedmq_get_json_number(privacy, "epsilon"), fedmq_get_json_number(privacy, "delta"));
    if (json_is_object(json_object_get(job, "last")))
        fedmq_print_task(stdout, "  ", json_object_get(job, "last"));
    print_sites(json_object_get(job, "sites"));
    if (json_object_get(job, "truncated"))
        puts("  details are omitted because of their size; `fedmq history` has each task in full");
}

static bool print_status(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                         fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *text = fedmq_admin_status(admin, arguments->operands[0], err);
    if (!text)
        return false;
    if (fedmq_get_option(arguments, "json")) {
        fedmq_print_json(text);
        return true;
    }
    json_auto_t *status = json_loads(text, 0, nullptr);
    const json_t *jobs = json_object_get(status, "jobs");
    if (json_array_size(jobs) == 0)
        puts("no jobs");
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        if (i > 0)
            putchar('\n');
        print_job(json_array_get(jobs, i));
    }
    return true;
}

const fedmq_command_t fedmq_status_command = {
    .name = "status",
    .usage = "[JOB] --kit KIT [--json]",
    .summary = "Show the progress of each job and the state of each site",
    .details = "With a site's kit, only that site is shown.\n",
    .example = "fedmq status fashion --kit federation/admin.kit",
    .options = {FEDMQ_KIT_OPTION, {"json", .help = "print one JSON object"}},
    .operand_count = {.max = 1},
    .admin_action = print_status,
};
