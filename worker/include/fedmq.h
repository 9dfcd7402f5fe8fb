/* libfedmq: workers train at sites, a controller assigns their tasks, and admins manage jobs.
 *
 * A function that can fail takes `err` last, and returns false or NULL with `err` set. Arguments
 * are borrowed for the call. The library never prints and installs no signal handler. An object
 * created before fork() does not work in the child, where destroying it does nothing. */
#ifndef FEDMQ_H
#define FEDMQ_H

#include "fedmq_types.h"

#ifdef __cplusplus
extern "C" {
#endif

FEDMQ_API const char *fedmq_version(void);

/* ---- Connecting ---------------------------------------------------------------------------- */

/* A value for `kit`: connects as admin to the broker that runs in this process. */
#define FEDMQ_KIT_IN_PROCESS "inproc://fedmq"

/* Zero is the default for every field. */
typedef struct {
    const char *kit;     /* a path; NULL selects $FEDMQ_KIT */
    const char *address; /* HOST:PORT; NULL selects $FEDMQ_ADDRESS, then the kit's address */
    const char *job;     /* optional for a worker while the broker has only one job */

    /* Timeout of the first connection: by default 60 s, and for an admin 3 s, or 9 s with a URL or
     * a proxy. After that, workers and controllers reconnect indefinitely. */
    uint64_t connect_timeout_ms;

    /* Receives log messages, on any thread. Must not call the library. */
    void (*log)(fedmq_level_t level, const char *text, void *user);
    /* Receives the progress of a large transfer, on any thread. Must not call the library. */
    void (*progress)(uint64_t done_bytes, uint64_t total_bytes, void *user);
    /* Polled every 100 ms by a blocked call, on that call's thread. Returning true fails the call
     * with FEDMQ_INTERRUPTED. */
    bool (*interrupted)(void *user);
    void *user;
} fedmq_options_t;

/* ---- Workers: one thread at a time --------------------------------------------------------- */

typedef struct fedmq_worker fedmq_worker_t;

/* Owned by the worker, and valid until the next fedmq_worker_next. */
typedef struct {
    const char *job;
    const char *name;
    uint64_t round;          /* counts from 1 */
    const char *config;      /* a JSON object */
    const uint8_t *model_id; /* FEDMQ_ID_BYTES bytes */
    /* Writable. A reply releases it and sets this field to NULL: retain it to keep it. */
    fedmq_params_t *params;
    uint64_t job_id; /* distinguishes the job from an earlier job of the same name */
    bool is_masked;  /* secure aggregation hides the reply from the broker */
    bool is_late;    /* set with FEDMQ_REFUSED: the reply missed a deadline, which is logged */
} fedmq_task_t;

/* Set `params` or `tensors`, or neither to send only metrics. The task's own `params`, if not
 * retained, are sent without a copy; all other values are copied before the call returns. If the
 * task requires its own layout, as a mean does, aliases and frozen tensors are omitted, and floats
 * of another width are converted. */
typedef struct {
    fedmq_params_t *params;
    const fedmq_tensor_t *tensors;
    size_t tensor_count;
    bool is_diff; /* the values are to be added to the task's */
    double weight;
    const fedmq_metric_t *metrics;
    size_t metric_count;
} fedmq_reply_t;

/* Connects, and waits for the broker's welcome. The job need not exist yet. */
FEDMQ_API fedmq_worker_t *fedmq_worker_new(const fedmq_options_t *options, fedmq_error_t *err);

/* Leaves the job, so that later rounds do not wait for this site. If `interrupted` returns true, it
 * only disconnects, and the broker waits for the site as after a crash. */
FEDMQ_API void fedmq_worker_destroy(fedmq_worker_t **self_p);

/* The site's name, from its kit. */
FEDMQ_API const char *fedmq_worker_site(const fedmq_worker_t *self);

/* Waits for a task; a previous task without a reply is reported as skipped. Returns NULL with
 * FEDMQ_OK when the job has finished, and with FEDMQ_JOB_FAILED when it has failed. */
FEDMQ_API fedmq_task_t *fedmq_worker_next(fedmq_worker_t *self, fedmq_error_t *err);

/* Sends the result and waits for the broker's acknowledgement. After FEDMQ_INVALID the task is
 * still open; after FEDMQ_REFUSED, continue with the next task. */
FEDMQ_API bool fedmq_task_reply(fedmq_task_t *task, const fedmq_reply_t *reply, fedmq_error_t *err);

/* Replies with an error. `reason` is sent to the broker verbatim. */
FEDMQ_API bool fedmq_task_fail(fedmq_task_t *task, const char *reason, fedmq_error_t *err);

/* The number at `key` in the task's config, or `fallback`. */
FEDMQ_API double fedmq_task_config_number(const fedmq_task_t *task, const char *key,
                                          double fallback);

/* ---- Collectives: the workers of a `collective` job ---------------------------------------- */

typedef struct {
    size_t rank; /* by site name, from 0 */
    size_t world_size;
    const char *config; /* a JSON object */
} fedmq_place_t;

/* Waits until all sites have connected and the job starts. The worker owns the result. */
FEDMQ_API const fedmq_place_t *fedmq_worker_place(fedmq_worker_t *self, fedmq_error_t *err);

/* Every rank makes the same calls in the same order, and each call returns when this rank has the
 * result. After FEDMQ_INVALID nothing was sent; any other failure ends the job. */

/* `result` holds `count` values. It may equal `values`, which costs a copy. */
FEDMQ_API bool fedmq_all_reduce(fedmq_worker_t *self, const void *values, void *result,
                                size_t count, fedmq_dtype_t dtype, fedmq_reduction_t reduction,
                                fedmq_error_t *err);

/* `result` holds `count` values for each rank. */
FEDMQ_API bool fedmq_all_gather(fedmq_worker_t *self, const void *values, void *result,
                                size_t count, fedmq_dtype_t dtype, fedmq_error_t *err);

/* `count` may differ between ranks. The worker owns the result, until its next operation. */
FEDMQ_API void *fedmq_all_gather_v(fedmq_worker_t *self, const void *values, size_t count,
                                   fedmq_dtype_t dtype, size_t *result_count, fedmq_error_t *err);

/* Copies `values` from rank `root` to all other ranks. */
FEDMQ_API bool fedmq_broadcast(fedmq_worker_t *self, void *values, size_t count,
                               fedmq_dtype_t dtype, size_t root, fedmq_error_t *err);

/* The `count` of a broadcast at a rank other than the root: accepts the root's count. */
#define FEDMQ_ANY_COUNT SIZE_MAX

/* The full description of any of these operations. */
typedef struct {
    fedmq_operation_t operation;
    fedmq_dtype_t dtype;
    const void *values;
    size_t count;
    void *result; /* if NULL, set to memory that is valid until the next operation */
    fedmq_reduction_t reduction;
    size_t root;
    const char *label; /* optional text that must match across ranks, such as a shape */
    bool claims_rank;  /* `rank` is an input, which the broker verifies */
    /* Outputs */
    size_t rank;
    uint64_t sequence; /* counts from 0 */
    size_t result_count;
} fedmq_collective_t;

FEDMQ_API bool fedmq_worker_perform(fedmq_worker_t *self, fedmq_collective_t *call,
                                    fedmq_error_t *err);

/* Called around each operation, on its thread. Either may be NULL; returning false fails the call.
 * `before` may replace `values`, keeping `count`, and `after` may modify `result`. */
typedef struct {
    bool (*before)(fedmq_collective_t *call, void *user, fedmq_error_t *err);
    bool (*after)(fedmq_collective_t *call, void *user, fedmq_error_t *err);
    void *user;
} fedmq_collective_hooks_t;

FEDMQ_API void fedmq_worker_hook(fedmq_worker_t *self, const fedmq_collective_hooks_t *hooks);

/* Returns false, with the reason in `err`, if the job has ended. Does not block. */
FEDMQ_API bool fedmq_worker_check(fedmq_worker_t *self, fedmq_error_t *err);

/* Reports that this rank has made its last call. A nonzero `exit_code` fails the job, as does
 * destroying the worker without this call. fedmq_worker_next then waits for the other ranks. Does
 * nothing for a worker without a rank. */
FEDMQ_API bool fedmq_worker_done(fedmq_worker_t *self, unsigned exit_code, fedmq_error_t *err);

/* ---- Controllers: any thread --------------------------------------------------------------- */

typedef struct fedmq_controller fedmq_controller_t;

/* A reference-counted handle to a model that is stored in the broker. */
typedef struct fedmq_model fedmq_model_t;

/* A task that has been started and not yet waited for. */
typedef struct fedmq_pending fedmq_pending_t;

/* One site's result. */
typedef struct {
    const char *site;
    uint64_t round; /* the round that the result was computed for */
    double weight;
    const fedmq_metric_t *metrics;
    size_t metric_count;
    const char *error; /* why the result was excluded; NULL if it was accepted */
    bool late;
    /* NULL if the result had no tensors or was aggregated. In a relay, set only for callbacks. */
    fedmq_model_t *model;
    bool is_diff; /* only in FEDMQ_EVENT_BEFORE_ACCEPT, which sees the values as they were sent */
} fedmq_result_t;

typedef struct {
    fedmq_status_t status;
    const char *error;    /* why there is no mean, or why the task failed; else NULL */
    fedmq_model_t *model; /* the mean, a relay's last model, or a send's result; else NULL */
    const fedmq_metric_t *metrics; /* weighted means over the sites that sent each metric */
    size_t metric_count;
    const fedmq_result_t *results; /* sorted by site name; in a relay, by arrival */
    size_t result_count;
    const char *const *missing; /* the targets that did not respond, or were skipped */
    size_t missing_count;
    /* The two parts of `error`, each NULL if absent. The detail quotes the errors of single sites,
     * so pass only the cause to fedmq_controller_panic. */
    const char *error_cause, *error_detail;
} fedmq_outcome_t;

/* Initialize with fedmq_request(). A timeout of 0 means no timeout. */
typedef struct {
    const char *name;
    fedmq_model_t *model;       /* NULL sends no tensors */
    const char *config;         /* a JSON object, or NULL */
    const char *const *targets; /* NULL: all connected sites, by name */
    size_t target_count;
    uint64_t round; /* 0: one more than the model's */
    uint64_t timeout_ms;
    uint64_t site_timeout_ms; /* how long to wait for a disconnected site: 10 minutes */
    size_t quorum;            /* with fewer accepted results, the task has no model */
    bool metrics_only;        /* the tensors of results are neither sent nor kept */
    double max_weight;        /* 2^53 */
    /* NULL, or a JSON object with any of the job file keys aggregator, optimizer, privacy, buffers,
     * compression and secure_aggregation. All but compression need a broadcast with `aggregate`;
     * secure_aggregation also works with `metrics_only`. */
    const char *rules;

    /* Broadcast */
    fedmq_aggregate_t aggregate;
    bool reproducible;          /* the mean's bits do not depend on the order of arrival */
    size_t min_responses;       /* 0: all targets */
    uint64_t wait_after_min_ms; /* 10 s; 0 ends the task immediately */

    /* Send and relay */
    fedmq_order_t order;
    uint64_t assignment_timeout_ms;
    uint64_t result_timeout_ms;
    bool dynamic_targets;

    /* Called for each result, on the controller's callback thread. It may start tasks and read
     * models, but must not wait for a task. */
    void (*on_result)(const fedmq_result_t *result, void *user);
    /* The last callback with `user`: the task has ended or was rejected, or the run has ended. Keep
     * `user` valid until this call or the end of the run, even if starting the task fails. */
    void (*on_done)(void *user);
    void *user;
} fedmq_request_t;

typedef enum {
    FEDMQ_EVENT_STARTED,
    FEDMQ_EVENT_MODEL_LOADED,  /* model */
    FEDMQ_EVENT_BEFORE_TASK,   /* task_name, model */
    FEDMQ_EVENT_BEFORE_ACCEPT, /* task_name, result; on the callback thread */
    FEDMQ_EVENT_AFTER_ACCEPT,  /* task_name, result; on the callback thread */
    FEDMQ_EVENT_LATE_RESULT,   /* result, for a finished or unknown task; on the callback thread */
    FEDMQ_EVENT_BEFORE_SAVE,   /* model */
    FEDMQ_EVENT_AFTER_SAVE,    /* model */
} fedmq_event_kind_t;

/* All fields are borrowed for the callback. */
typedef struct {
    fedmq_event_kind_t kind;
    const char *task_name;
    fedmq_model_t *model;
    const fedmq_result_t *result;
    fedmq_controller_t *controller;
    char refusal[256]; /* in FEDMQ_EVENT_BEFORE_ACCEPT, a reason written here rejects the result */
} fedmq_event_t;

typedef struct {
    /* The control flow. True finishes the job. False fails it with `err`, whose text sites do not
     * receive; FEDMQ_INTERRUPTED leaves it resumable instead. If the connection is lost, calls fail
     * with FEDMQ_RESTARTED, and `run` is called again to resume from the saved model. */
    bool (*run)(fedmq_controller_t *controller, void *user, fedmq_error_t *err);
    void (*on_event)(fedmq_event_t *event, void *user);
    unsigned events; /* the subscribed events, each as 1U << kind */
    void *user;
    bool ignore_result_error; /* exclude a site that fails, instead of failing the job */
    bool allow_empty_model;   /* with no initial model, the first results define the tensors */
} fedmq_flow_t;

/* Runs `flow` as the controller of `options->job`, which it creates or resumes. Returns true if the
 * job finished. */
FEDMQ_API bool fedmq_controller_run(const fedmq_options_t *options, const fedmq_flow_t *flow,
                                    fedmq_error_t *err);

/* For a thread that may outlive `run`: its calls then fail instead of using freed memory. */
FEDMQ_API fedmq_controller_t *fedmq_controller_retain(fedmq_controller_t *self);
FEDMQ_API void fedmq_controller_release(fedmq_controller_t **self_p);

/* Fails the job and sends `reason` to its sites. Blocked and later calls get FEDMQ_JOB_FAILED. */
FEDMQ_API void fedmq_controller_panic(fedmq_controller_t *self, const char *reason);

/* Likewise, but sites get `public_cause`; only admins and the job's owner get `private_text`. */
FEDMQ_API void fedmq_controller_fail(fedmq_controller_t *self, const char *public_cause,
                                     const char *private_text);

/* Sorted names. A leaf has one name for all the sites below it. The caller frees the list. */
typedef struct {
    size_t count;
    size_t leaf_count; /* how many of the names are leaves */
    size_t site_count; /* including the sites below leaves */
    const char *names[];
} fedmq_sites_t;

FEDMQ_API void fedmq_sites_destroy(fedmq_sites_t **self_p);

/* Waits for at least `count` connected sites and returns them, or fails with FEDMQ_TIMED_OUT. */
FEDMQ_API fedmq_sites_t *fedmq_wait_for_sites(fedmq_controller_t *self, size_t count,
                                              uint64_t timeout_ms, fedmq_error_t *err);

/* Samples up to `count` (0: all) of the sites that are connected or still waited for. The sample
 * depends only on `seed`, `round` and that set. Fails if it would have to split a leaf. */
FEDMQ_API fedmq_sites_t *fedmq_sample_sites_for_round(fedmq_controller_t *self, size_t count,
                                                      uint64_t seed, uint64_t round,
                                                      fedmq_error_t *err);

/* Likewise without a round, so one `seed` selects the same sites in every round. */
FEDMQ_API fedmq_sites_t *fedmq_sample_sites(fedmq_controller_t *self, size_t count, uint64_t seed,
                                            fedmq_error_t *err);

/* The job's saved model; else the file at `initial_path`, which may be NULL, saved as round 0. */
FEDMQ_API fedmq_model_t *fedmq_load_model(fedmq_controller_t *self, const char *initial_path,
                                          fedmq_error_t *err);

/* As fedmq_load_model, with the initial values in memory. */
FEDMQ_API fedmq_model_t *fedmq_load_model_or(fedmq_controller_t *self, fedmq_params_t *initial,
                                             fedmq_error_t *err);

/* The model saved or submitted under `name`, or FEDMQ_NOT_FOUND. */
FEDMQ_API fedmq_model_t *fedmq_load_named_model(fedmq_controller_t *self, const char *name,
                                                fedmq_error_t *err);

/* Uploads `params` as a model that has completed `round` rounds. `metadata` is a JSON object of
 * strings; NULL keeps the metadata of `params`. */
FEDMQ_API fedmq_model_t *fedmq_put_model(fedmq_controller_t *self, fedmq_params_t *params,
                                         uint64_t round, const char *metadata, fedmq_error_t *err);

typedef struct {
    fedmq_save_mode_t mode;
    const char *name;     /* NULL: "model", which fedmq_load_model loads */
    const char *metadata; /* a JSON object of strings to add to the model's, or NULL */
} fedmq_save_t;

/* Saves atomically, with the round and the metadata. `how` may be NULL. */
FEDMQ_API bool fedmq_save_model(fedmq_controller_t *self, fedmq_model_t *model,
                                const fedmq_save_t *how, fedmq_error_t *err);

FEDMQ_API fedmq_model_t *fedmq_model_retain(fedmq_model_t *self);
FEDMQ_API void fedmq_model_release(fedmq_model_t **self_p);

/* The model's completed rounds, its number of tensors, and its metadata as JSON or NULL. */
FEDMQ_API uint64_t fedmq_model_round(const fedmq_model_t *self);
FEDMQ_API size_t fedmq_model_tensor_count(const fedmq_model_t *self);
FEDMQ_API const char *fedmq_model_metadata(const fedmq_model_t *self);

/* Downloads the values; works only during the run. The caller releases the result. */
FEDMQ_API fedmq_params_t *fedmq_model_params(fedmq_model_t *self, fedmq_error_t *err);

/* The tensors whose names match any of the shell `patterns`. Each pattern must match a tensor. */
FEDMQ_API fedmq_model_t *fedmq_model_select(fedmq_model_t *self, const char *const *patterns,
                                            size_t count, fedmq_error_t *err);

/* `self` with the tensors of `part` in place of its own, and with the round of `part`. */
FEDMQ_API fedmq_model_t *fedmq_model_merge(fedmq_model_t *self, fedmq_model_t *part,
                                           fedmq_error_t *err);

/* For SCAFFOLD: the model with its control variates as tensors named control/NAME, and back. */
FEDMQ_API fedmq_model_t *fedmq_model_with_control(fedmq_model_t *self, fedmq_error_t *err);
FEDMQ_API fedmq_model_t *fedmq_model_without_control(fedmq_model_t *self, fedmq_error_t *err);

/* A model that was sent to a site, and the site's result. */
typedef struct {
    fedmq_model_t *before, *after;
    double scale; /* above 0 */
} fedmq_change_t;

/* The next round's model. The step is the sum of scale * (after - before), passed through the
 * optimizer in `rules`, which may be NULL. Buffers and integers are averaged. */
FEDMQ_API fedmq_model_t *fedmq_model_apply(fedmq_model_t *self, const fedmq_change_t *changes,
                                           size_t count, const char *rules, fedmq_error_t *err);

/* Returns a request with default values. A NULL `name` means "train". */
FEDMQ_API fedmq_request_t fedmq_request(const char *name, fedmq_model_t *model);

/* Each blocks until its task ends, and returns an outcome whatever the task's status. */
FEDMQ_API fedmq_outcome_t *
fedmq_broadcast_model(fedmq_controller_t *self, const fedmq_request_t *request, fedmq_error_t *err);
FEDMQ_API fedmq_outcome_t *fedmq_send_model(fedmq_controller_t *self,
                                            const fedmq_request_t *request, fedmq_error_t *err);
FEDMQ_API fedmq_outcome_t *fedmq_relay_model(fedmq_controller_t *self,
                                             const fedmq_request_t *request, fedmq_error_t *err);
FEDMQ_API void fedmq_outcome_destroy(fedmq_outcome_t **self_p);

/* Starts a task without blocking. Tasks still open when `run` returns true are waited for. */
FEDMQ_API fedmq_pending_t *fedmq_start_task(fedmq_controller_t *self, fedmq_pattern_t pattern,
                                            const fedmq_request_t *request, fedmq_error_t *err);
FEDMQ_API bool fedmq_pending_is_done(fedmq_pending_t *self);
FEDMQ_API void fedmq_pending_cancel(fedmq_pending_t *self);

/* Waits for the task and its callbacks. The outcome can be taken once. */
FEDMQ_API fedmq_outcome_t *fedmq_pending_wait(fedmq_pending_t *self, fedmq_error_t *err);

/* Waits until one of `count` tasks (at least 1) is done and sets *index, or fails with
 * FEDMQ_TIMED_OUT. */
FEDMQ_API bool fedmq_pending_wait_any(fedmq_pending_t *const *pendings, size_t count,
                                      uint64_t timeout_ms, size_t *index, fedmq_error_t *err);

/* Releases the handle, which may outlive the run. The task continues. */
FEDMQ_API void fedmq_pending_destroy(fedmq_pending_t **self_p);

/* ---- Admins: one thread at a time ---------------------------------------------------------- */

typedef struct fedmq_admin fedmq_admin_t;

typedef struct {
    const char *name; /* "model" is the initial model */
    fedmq_params_t *params;
} fedmq_named_params_t;

/* Receives one line of a job's history: a JSON object, without the newline. */
typedef void fedmq_history_fn(const char *line, void *user);

FEDMQ_API fedmq_admin_t *fedmq_admin_new(const fedmq_options_t *options, fedmq_error_t *err);
FEDMQ_API void fedmq_admin_destroy(fedmq_admin_t **self_p);

/* Returns the status of `job`, or of all jobs if it is NULL, as JSON that the caller frees. A
 * site's kit sees only that site's status. */
FEDMQ_API char *fedmq_admin_status(fedmq_admin_t *self, const char *job, fedmq_error_t *err);

/* Starts a job with a built-in workflow. `settings` has the keys of a job file, as JSON. Returns
 * once the job and its models are durable. */
FEDMQ_API bool fedmq_admin_submit(fedmq_admin_t *self, const char *settings,
                                  const fedmq_named_params_t *models, size_t model_count,
                                  fedmq_error_t *err);

/* Reports the existing history and, with `follow`, new lines until the job ends, across restarts of
 * the broker; a job that did not finish then fails with FEDMQ_JOB_FAILED. */
FEDMQ_API bool fedmq_admin_history(fedmq_admin_t *self, const char *job, bool follow,
                                   fedmq_history_fn *on_line, void *user, fedmq_error_t *err);

FEDMQ_API bool fedmq_admin_abort(fedmq_admin_t *self, const char *job, fedmq_error_t *err);
FEDMQ_API bool fedmq_admin_resume(fedmq_admin_t *self, const char *job, fedmq_error_t *err);

/* Deletes a job that is not running, and all its saved data. */
FEDMQ_API bool fedmq_admin_delete(fedmq_admin_t *self, const char *job, fedmq_error_t *err);

/* Downloads the job's latest model, or the model saved under `name` if that is not NULL. */
FEDMQ_API fedmq_params_t *fedmq_admin_fetch(fedmq_admin_t *self, const char *job, const char *name,
                                            fedmq_error_t *err);

#ifdef __cplusplus
}
#endif

#endif
