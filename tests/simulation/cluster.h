/* One run: brokers, sites and a controller, each of which is restarted when it exits or crashes. */
#pragma once

#include "broker/store/store.h"
#include "tests/simulation/runtime.h"

#include <fedmq.h>

#define SIM_JOB "job"

/* Brokers have indices: the root, then its leaves. */
enum { SIM_MAX_SITES = 4, SIM_ROOT = 0, SIM_MAX_LEAVES = 2, SIM_MAX_BROKERS };

typedef enum { SIM_UNCOMPRESSED, SIM_BF16, SIM_FP16, SIM_INT8 } sim_codec_t;

extern const char *const sim_site_names[SIM_MAX_SITES];

/* The configuration of a run, derived from its seed. */
typedef struct {
    size_t site_count, value_count;
    uint64_t rounds;
    const char *builtin; /* the workflow's name; nullptr if controller.c runs the job */
    size_t threshold;    /* of secure aggregation, or 0 */
    bool has_range, sites_require_secure_aggregation;
    bool is_collective, is_private;
    sim_codec_t codec;
    bool is_lossless; /* every update is a diff that the codec represents exactly */
    char rules[192];  /* a JSON object with the compression or privacy settings */
    size_t leaf_count;
    size_t site_brokers[SIM_MAX_SITES]; /* the index of the broker that each site connects to */
} sim_plan_t;

extern sim_plan_t sim_plan;

/* Coverage counters: a long series of runs fails if one of them stays 0. */
typedef enum {
    SIM_STALL,
    SIM_DISCONNECT,
    SIM_DROP,
    SIM_DUPLICATE,
    SIM_CORRUPTION,
    SIM_FREEZE,
    SIM_SITE_CRASH,
    SIM_CONTROLLER_CRASH,
    SIM_BROKER_CRASH,
    SIM_BROKER_STOP,
    SIM_MEAN,
    SIM_SEND,
    SIM_RELAY,
    SIM_CHUNKED,
    SIM_BUILT_IN,
    SIM_REJECTION,
    SIM_REUSE,
    SIM_SECURE_SUM,
    SIM_SECURE_DROPOUT,
    SIM_SECURE_REPEAT,
    SIM_BF16_MEAN,
    SIM_FP16_MEAN,
    SIM_INT8_MEAN,
    SIM_LOSSLESS_MEAN,
    SIM_PRIVATE_MODEL,
    SIM_PRIVATE_DROPOUT,
    SIM_PRIVATE_REPEAT,
    SIM_BUDGET_SPENT,
    SIM_ALL_REDUCE,
    SIM_ALL_GATHER,
    SIM_ALL_GATHER_V,
    SIM_COLLECTIVE_BROADCAST,
    SIM_COLLECTIVE_FINISHED,
    SIM_COLLECTIVE_FAILED,
    SIM_RANK_RESTART,
    SIM_TIERED_MEAN,
    SIM_TIERED_DROPOUT,
    SIM_LEAF_CRASH,
    SIM_EVENT_COUNT,
} sim_event_t;

/* main.c */
void sim_count_event(sim_event_t event);

/* cluster.c. The run's first thread. The working directory must be the root's state directory. */
void *sim_cluster_run(void *);

/* True once fault injection has stopped. The job must then finish. */
bool sim_is_fault_free_phase(void);

/* `weight` multiplies the probability. */
bool sim_is_fault_due(unsigned weight);
void sim_inject_process_fault(void);
void sim_inject_controller_fault(void);

/* For a client in the current process. */
fedmq_options_t sim_get_client_options(const char *kit);
fedmq_worker_t *sim_create_worker(size_t site, fedmq_error_t *err);

static inline size_t sim_get_site_index(const char *name)
{
    return (size_t)(name[0] - 'a');
}

/* site.c and controller.c: the main function of a process. True if it saw the job finish. */
bool sim_site_run(size_t site);
bool sim_controller_run(void);

/* secure.c: replaces a site's update and the controller's round under secure aggregation */
void sim_secure_choose_plan(void);
void sim_secure_send_update(size_t site, fedmq_task_t *task, bool has_nan);
bool sim_secure_attempt_round(fedmq_controller_t *controller, fedmq_request_t request,
                              fedmq_model_t **model, fedmq_error_t *err);

/* collective.c */
void sim_collective_choose_plan(void);
bool sim_collective_run_rank(size_t site);
void sim_collective_check_end(const fedmq_job_record_t *record);

/* tiers.c. A leaf's name is also its state directory. */
typedef struct {
    const char *name, *state_directory;
    uint16_t port;
} sim_broker_t;

extern const sim_broker_t sim_brokers[SIM_MAX_BROKERS];

void sim_tiers_choose_plan(void);

/* The names of the root's own sites and its leaves. Returns their count. */
size_t sim_tiers_list_targets(const char *names[static SIM_MAX_SITES]);

/* disk.c. The queries and checks are of the root's disk. */
void sim_disk_format(void);
void sim_disk_destroy(void);

/* Checks that the saved model is of `round` or later, and that the history has rounds 1 to
 * `round`. */
void sim_disk_check_round(uint64_t round);

/* Checks that the job is recorded as finished, with all rounds that its privacy budget allowed. */
void sim_disk_check_finished(void);

const fedmq_job_record_t *sim_disk_get_record(void);
