/* Repeats a round whose sum a restart or a restore has lost. Sums of one round over two sets of
 * sites could reveal an update, so each site records the sum's cohort, and joins no other. */
#include "broker/reducers/secure/internal.h"
#include "common/log.h"

void fedmq_cohort_add_report(fedmq_participant_t *participant, fedmq_value_t cohort)
{
    fedmq_secure_task_t *secure = participant->secure;
    size_t site_count = fedmq_get_uint(cohort, "site_count"), name_count, index = 0;
    const char **names = fedmq_get_texts(cohort, "sites", &name_count);
    uint64_t id = participant->cohort_id = fedmq_get_uint(cohort, "id");
    if (id == 0)
        return;
    while (index < secure->cohort_count &&
           (secure->cohorts[index].id != id || secure->cohorts[index].site_count != site_count))
        index++;
    if (index == secure->cohort_count) {
        secure->cohorts = fedmq_grow(secure->cohorts, &secure->cohort_capacity,
                                     ++secure->cohort_count, sizeof *secure->cohorts);
        secure->cohorts[index] = (fedmq_cohort_report_t){id, site_count, .names = json_object()};
    }
    fedmq_cohort_report_t *report = &secure->cohorts[index];
    report->reporter_count++;
    for (size_t i = 0; i < FEDMQ_MIN(name_count, FEDMQ_MAX_SHARES); i++)
        if (!json_object_get(report->names, names[i]) &&
            fedmq_name_check(names[i], "site name", &(fedmq_error_t){}))
            json_object_set_new(report->names, names[i], json_false());
}

/* The cohort's sites that have neither responded nor had a second assignment, as keys. */
static json_t *find_unreached_sites(const fedmq_task_info_t *info,
                                    const fedmq_cohort_report_t *cohort)
{
    json_t *unreached = json_object(), *is_reassigned;
    const char *name;
    json_object_foreach (cohort->names, name, is_reassigned)
        if (json_is_false(is_reassigned) &&
            info->host->transport_ops.is_enrolled(info->host->transport, name))
            json_object_set_new(unreached, name, json_true());
    for (size_t i = 0; i < info->response_count; i++)
        if (!info->responses[i].is_missing && !info->responses[i].is_late)
            json_object_del(unreached, fedmq_job_site_get_info(info->responses[i].site)->name);
    return unreached;
}

/* After a restart, a controller may begin with fewer sites, or sample other sites. */
static bool reopen_task(const fedmq_secure_task_t *secure, const fedmq_cohort_report_t *cohort)
{
    json_auto_t *unreached = find_unreached_sites(secure->info, cohort);
    FEDMQ_AUTO_FREE fedmq_site_t *targets =
        fedmq_alloc(json_object_size(unreached), sizeof *targets);
    size_t target_count = 0;
    const char *name;
    json_t *value;
    json_object_foreach (unreached, name, value)
        targets[target_count++] =
            fedmq_job_site_get_info(fedmq_job_find_or_add_site(secure->info->job, name))->index;
    bool is_open = fedmq_task_reopen(secure->task, targets, target_count);
    if (is_open)
        json_object_update(cohort->names, unreached);
    return is_open;
}

/* The name of a site of the cohort that cannot participate, or nullptr. */
static const char *find_missing_site(const fedmq_secure_task_t *secure,
                                     const fedmq_cohort_report_t *cohort)
{
    const char *name;
    json_t *value;
    json_object_foreach (cohort->names, name, value) {
        const fedmq_job_site_t *site = fedmq_job_find_site(secure->info->job, name);
        const fedmq_participant_t *participant =
            site ? fedmq_job_site_get_info(site)->deferred_state : nullptr;
        if (!participant || participant->secure != secure ||
            (participant->cohort_id != 0 && participant->cohort_id != cohort->id))
            return name;
    }
    return nullptr;
}

/* The exclusion is not the site's error, so its ack reports success. */
static void exclude_participant(fedmq_participant_t *participant, const char *cause)
{
    if (!participant->is_released)
        fedmq_task_retract_response(participant->secure->task, participant->site, cause);
    fedmq_participant_release(participant, nullptr);
}

static void select_cohort(fedmq_secure_task_t *secure, const fedmq_cohort_report_t *cohort)
{
    fedmq_task_info_t *info = secure->info;
    fedmq_log(FEDMQ_LOG_INFO,
              "job %s: round %" PRIu64 " is repeated over the %zu sites of its earlier sum",
              secure->job->record.name, info->spec.round, cohort->site_count);
    for (size_t i = 0; i < secure->participant_count; i++)
        if (!json_object_get(cohort->names, secure->participants[i]->site_info->name))
            exclude_participant(secure->participants[i],
                                "it was not in the earlier sum of this round");
    secure->is_repetition = true;
    secure->parameters.cohort_id = cohort->id;
    info->spec.quorum = FEDMQ_MIN(info->spec.quorum, cohort->site_count);
    /* The default divisor is the number of targets, which the cohort has replaced. */
    if (fedmq_rules_are_private(&info->rules) &&
        !json_is_number(json_object_get(json_object_get(info->rules.json, "privacy"), "sites")))
        info->rules.privacy.sites = cohort->site_count + secure->zero_weight_count;
}

/* A sum without the sites that unmasked the earlier sum differs from that sum by at least
 * `threshold` sites. */
static void exclude_reporters(fedmq_secure_task_t *secure, const char *missing_site)
{
    FEDMQ_AUTO_FREE char *cause = fedmq_format(
        "it can repeat this round only with all sites of the earlier sum, and %s %s",
        missing_site ? missing_site : "their names", missing_site ? "is missing" : "are unknown");
    for (size_t i = 0; i < secure->participant_count; i++)
        if (secure->participants[i]->cohort_id != 0)
            exclude_participant(secure->participants[i], cause);
}

void fedmq_cohort_select_participants(fedmq_secure_task_t *secure)
{
    const fedmq_cohort_report_t *cohort = secure->cohorts;
    for (size_t i = 1; i < secure->cohort_count; i++)
        if (secure->cohorts[i].reporter_count > cohort->reporter_count)
            cohort = &secure->cohorts[i];
    if (reopen_task(secure, cohort))
        return;
    /* Fewer than `threshold` sites must not be able to lower the quorum. */
    bool is_trusted = cohort->reporter_count >= secure->options.threshold ||
                      cohort->site_count + secure->zero_weight_count >= secure->info->spec.quorum;
    const char *missing_site = find_missing_site(secure, cohort);
    if (is_trusted && !missing_site && cohort->site_count > 0 &&
        json_object_size(cohort->names) == cohort->site_count)
        select_cohort(secure, cohort);
    else
        exclude_reporters(secure, missing_site);
}
