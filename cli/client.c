#include "cli/client.h"

#include "common/log.h"

static void log_line(fedmq_level_t level, const char *text, void *progress)
{
    fedmq_progress_clear(progress);
    fedmq_log(level, "%s", text);
}

fedmq_options_t fedmq_make_client_options(const fedmq_arguments_t *arguments,
                                          fedmq_progress_t *progress)
{
    *progress = (fedmq_progress_t){.label = "model", .counts_bytes = true};
    return (fedmq_options_t){.kit = fedmq_get_option(arguments, "kit"),
                             .log = log_line,
                             .progress = fedmq_progress_update,
                             .user = progress};
}

bool fedmq_run_as_admin(const fedmq_arguments_t *arguments, fedmq_admin_fn *action, void *user,
                        fedmq_error_t *err)
{
    fedmq_progress_t progress;
    fedmq_options_t options = fedmq_make_client_options(arguments, &progress);
    fedmq_admin_t *admin = fedmq_admin_new(&options, err);
    bool ok = admin && action(admin, arguments, user, err);
    fedmq_admin_destroy(&admin);
    fedmq_progress_clear(&progress);
    return ok;
}
