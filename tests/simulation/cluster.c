#include "tests/simulation/cluster.h"

#include "broker/broker.h"
#include "common/transfer/chunk.h"
#include "tests/simulation/network.h"
#include "tests/simulation/oracle.h"

#include <stdio.h>

#define FAULT_PHASE_US (10 * SIM_SECONDS)

/* A connection attempt whose packets are lost times out after 30 s. */
#define RECOVERY_TIMEOUT_US (90 * SIM_SECONDS)

/* A site's role is its index, and a broker's is BROKER plus its index. */
enum { CONTROLLER = SIM_MAX_SITES, BROKER, ROLE_COUNT = BROKER + SIM_MAX_BROKERS };

const char *const sim_site_names[] = {"a", "b", "c", "d"};
sim_plan_t sim_plan;

typedef struct {
    size_t role;
    sim_process_t process;
    fedmq_broker_t *broker;
    bool has_ended, has_finished;
} process_instance_t;

static struct {
    fedmq_broker_settings_t settings[SIM_MAX_BROKERS];
    uint64_t fault_free_start_us, packets_per_fault;
    size_t remaining_fault_count, unfinished_count;
    process_instance_t *instances[ROLE_COUNT]; /* nullptr until a restart */
} cluster;

static bool has_crashed(void *process)
{
    return ((const sim_process_t *)process)->has_crashed;
}

static void trace_log(fedmq_level_t, const char *text, void *)
{
    sim_trace("%s", text);
}

fedmq_options_t sim_get_client_options(const char *kit)
{
    return (fedmq_options_t){.kit = kit,
                             .job = SIM_JOB,
                             .connect_timeout_ms = UINT64_MAX,
                             .log = trace_log,
                             .interrupted = has_crashed,
                             .user = sim_get_current_process()};
}

fedmq_worker_t *sim_create_worker(size_t site, fedmq_error_t *err)
{
    char kit[32];
    snprintf(kit, sizeof kit, "%s/sites/%s.kit",
             sim_brokers[sim_plan.site_brokers[site]].state_directory, sim_site_names[site]);
    fedmq_options_t options = sim_get_client_options(kit);
    return fedmq_worker_new(&options, err);
}

static bool run_broker(process_instance_t *instance)
{
    fedmq_error_t err;
    instance->broker = fedmq_broker_new(&cluster.settings[instance->role - BROKER], &err);
    SIM_CHECK(instance->broker && fedmq_broker_run(instance->broker, &err), "the broker failed: %s",
              err.text);
    fedmq_broker_t *broker = instance->broker;
    instance->broker = nullptr;
    fedmq_broker_destroy(&broker);
    return cluster.unfinished_count == 0;
}

static void *run_process(void *argument)
{
    process_instance_t *instance = argument;
    instance->has_finished = instance->role >= BROKER       ? run_broker(instance)
                             : instance->role == CONTROLLER ? sim_controller_run()
                             : sim_plan.is_collective ? sim_collective_run_rank(instance->role)
                                                      : sim_site_run(instance->role);
    sim_trace("exits");
    instance->has_ended = true;
    sim_signal(instance, 1);
    return nullptr;
}

static void *supervise_role(void *argument)
{
    size_t role = (process_instance_t **)argument - cluster.instances;
    const char *name = role >= BROKER       ? sim_brokers[role - BROKER].name
                       : role == CONTROLLER ? "controller"
                                            : sim_site_names[role];
    for (uint8_t count = 1; cluster.unfinished_count > 0; count++) {
        process_instance_t *instance = cluster.instances[role] = sim_alloc(sizeof *instance);
        instance->role = role;
        snprintf(instance->process.name, sizeof instance->process.name, "%s.%d", name, count);
        sim_thread_start(&instance->process, "main", run_process, instance);
        while (!instance->has_ended && !instance->process.has_crashed)
            sim_wait(instance, SIM_FOREVER);
        cluster.instances[role] = nullptr;
        if (instance->has_finished) {
            cluster.unfinished_count -= role < BROKER;
            sim_signal(&cluster, 1);
            break;
        }
        sim_sleep(sim_random_log_uniform(2 * SIM_SECONDS));
    }
    return nullptr;
}

bool sim_is_fault_free_phase(void)
{
    return sim_get_time_us() >= cluster.fault_free_start_us;
}

bool sim_is_fault_due(unsigned weight)
{
    bool is_due = cluster.remaining_fault_count > 0 && !sim_is_fault_free_phase() &&
                  sim_random_range(1, cluster.packets_per_fault) <= weight;
    cluster.remaining_fault_count -= is_due;
    return is_due;
}

static void inject_role_fault(size_t role)
{
    process_instance_t *instance = cluster.instances[role];
    if (!instance || instance->has_ended || instance->process.has_crashed ||
        (role >= BROKER && !instance->broker))
        return;
    if (sim_random_one_in(6)) {
        sim_count_event(SIM_FREEZE);
        instance->process.frozen_until_us =
            sim_get_time_us() + sim_random_range(0, 4 * SIM_SECONDS);
        return;
    }
    if (role >= BROKER)
        fedmq_broker_stop(instance->broker);
    if (role >= BROKER && sim_random_one_in(4)) {
        sim_count_event(SIM_BROKER_STOP);
        return;
    }
    sim_count_event(role > BROKER        ? SIM_LEAF_CRASH
                    : role == BROKER     ? SIM_BROKER_CRASH
                    : role == CONTROLLER ? SIM_CONTROLLER_CRASH
                                         : SIM_SITE_CRASH);
    sim_trace("%s crashed", instance->process.name);
    instance->process.has_crashed = true;
    sim_network_drop_connections(&instance->process, sim_random_one_in(4));
    sim_signal(instance, 1);
}

void sim_inject_process_fault(void)
{
    inject_role_fault(sim_random_one_in(2)
                          ? sim_random_range(CONTROLLER, BROKER + sim_plan.leaf_count)
                          : sim_random_range(0, sim_plan.site_count - 1));
}

void sim_inject_controller_fault(void)
{
    inject_role_fault(CONTROLLER);
}

/* Inline; a few chunks; or, rarely because it is slow, more than the initial credit window. */
static size_t choose_value_count(void)
{
    size_t tile = FEDMQ_TILE_BYTES / sizeof(float);
    if (!sim_random_one_in(3))
        return sim_random_range(8, 64);
    sim_count_event(SIM_CHUNKED);
    return sim_random_one_in(200) ? sim_random_range(33 * tile, 36 * tile)
                                  : tile + 1 + sim_random_log_uniform(2 * tile);
}

static void choose_features(void)
{
    sim_plan.is_collective = sim_random_one_in(8);
    if (sim_plan.is_collective) {
        sim_plan.builtin = "collective";
        sim_collective_choose_plan();
        return;
    }
    if (sim_random_one_in(8))
        sim_privacy_choose_plan();
    else if (sim_random_one_in(6))
        sim_tiers_choose_plan();
    bool needs_broadcast = sim_plan.is_private || sim_plan.leaf_count > 0;
    if (sim_random_one_in(5)) {
        sim_count_event(SIM_BUILT_IN);
        sim_plan.builtin = !needs_broadcast && sim_random_one_in(3) ? "cyclic" : "fedavg";
    }
    sim_secure_choose_plan();
    if (!sim_plan.is_private && !sim_plan.threshold && sim_random_one_in(4))
        sim_compression_choose_plan();
}

static fedmq_broker_settings_t choose_settings(size_t broker, uint64_t heartbeat_ms)
{
    fedmq_broker_settings_t settings = {.directory = sim_brokers[broker].state_directory,
                                        .listen = {.host = "*", .port = sim_brokers[broker].port},
                                        .heartbeat_ms = heartbeat_ms};
    /* A small budget makes the broker fold early, or spool. */
    size_t model_bytes = sim_plan.value_count * sizeof(float);
    settings.stage_budget_bytes = sim_random_one_in(3) ? sim_random_range(1, 4) * model_bytes : 0;
    settings.threads = sim_random_range(1, 2);
    settings.one_port = sim_random_one_in(5);
    if (broker != SIM_ROOT)
        snprintf(settings.upstream, sizeof settings.upstream, "sites/%s.kit",
                 sim_brokers[broker].name);
    return settings;
}

static void choose_plan(void)
{
    sim_plan = (sim_plan_t){.rules = "{}"};
    sim_plan.site_count = sim_random_range(1, SIM_MAX_SITES);
    sim_plan.value_count = choose_value_count();
    sim_plan.rounds = sim_random_range(2, 4);
    choose_features();
    cluster.fault_free_start_us = sim_get_time_us() + FAULT_PHASE_US;
    cluster.remaining_fault_count = sim_random_range(0, 10);
    /* A run without faults gets no heartbeats, which could hide a lost wakeup. */
    uint64_t heartbeat_ms =
        cluster.remaining_fault_count ? sim_random_range(200, 600) : 3600 * 1000;
    for (size_t broker = 0; broker <= sim_plan.leaf_count; broker++)
        cluster.settings[broker] = choose_settings(broker, heartbeat_ms);
    cluster.packets_per_fault = sim_random_range(8, 100);
    sim_trace("%zu sites, %zu leaves, %zu values, %d rounds, workflow %s, rules %s",
              sim_plan.site_count, sim_plan.leaf_count, sim_plan.value_count, (int)sim_plan.rounds,
              sim_plan.builtin ? sim_plan.builtin : "-", sim_plan.rules);
}

static sim_thread_t *start_role(size_t role)
{
    return sim_thread_start(sim_get_current_process(), "supervisor", supervise_role,
                            &cluster.instances[role]);
}

void *sim_cluster_run(void *)
{
    choose_plan();
    sim_oracle_init();
    sim_disk_format();
    uint64_t latency_us = sim_random_log_uniform(30 * SIM_MS);
    sim_network_start(latency_us, sim_random_one_in(20));
    cluster.unfinished_count = sim_plan.site_count + !sim_plan.builtin;
    sim_thread_t *brokers[SIM_MAX_BROKERS] = {};
    for (size_t broker = 0; broker <= sim_plan.leaf_count; broker++)
        brokers[broker] = start_role(BROKER + broker);
    for (size_t site = 0; site < sim_plan.site_count; site++)
        start_role(site);
    if (!sim_plan.builtin)
        start_role(CONTROLLER);

    while (cluster.unfinished_count > 0) {
        SIM_CHECK(
            sim_get_time_us() < cluster.fault_free_start_us + RECOVERY_TIMEOUT_US,
            "no progress: the job is unfinished at RECOVERY_TIMEOUT_US after the fault phase");
        sim_wait(&cluster, cluster.fault_free_start_us + RECOVERY_TIMEOUT_US);
    }
    cluster.remaining_fault_count = 0;
    sim_sleep(SIM_MS); /* lets a starting broker set `broker` */
    for (size_t role = BROKER; role < ROLE_COUNT; role++)
        if (cluster.instances[role] && cluster.instances[role]->broker)
            fedmq_broker_stop(cluster.instances[role]->broker);
    for (size_t broker = 0; broker <= sim_plan.leaf_count; broker++)
        sim_thread_join(brokers[broker]);
    sim_network_stop();
    sim_oracle_check_updates();
    if (sim_plan.is_private)
        sim_privacy_finish();
    sim_disk_destroy();
    return nullptr;
}
