/* A client's connection to the broker, on which workers, controllers and admins are built.
 *
 * No thread owns the sockets. A waiting thread polls them, so a message reaches the caller without
 * a context switch; while no thread waits, `heartbeat_thread` sends heartbeats and reconnects. Hold
 * `lock`, which also guards `owner`, for all functions but open and destroy. */
#pragma once

#include "common/wire/message.h"
#include "common/wire/message_builder.h"
#include "worker/connection/transfer_manager.h"
#include "worker/receipt_cache.h"

#include <fedmq.h>
#include <pthread.h>
#include <sys/queue.h>
#include <sys/types.h>

#define FEDMQ_FOREVER UINT64_MAX

/* A parsed message that owns its frame. */
typedef struct fedmq_received_message {
    fedmq_message_t message;
    zmq_msg_t frame;
    STAILQ_ENTRY(fedmq_received_message) entry;
} fedmq_received_message_t;

void fedmq_received_message_destroy(fedmq_received_message_t **self_p);

/* Callbacks run with the lock held. Only `kind` and `on_message` are required. */
typedef struct {
    const char *kind;
    uint64_t connect_timeout_ms; /* if the options have none; 0 means 60 s */
    bool reconnects;             /* else a disconnection is final, with FEDMQ_RESTARTED */
    bool (*on_kit)(void *owner, fedmq_error_t *err); /* before connecting, without the lock */
    void (*put_hello)(void *owner, fedmq_message_builder_t *hello);
    /* May take ownership of *message_p. Returning false closes the connection. */
    bool (*on_message)(void *owner, fedmq_received_message_t **message_p, fedmq_error_t *err);
    void (*on_idle)(void *owner);
} fedmq_connection_callbacks_t;

/* State that is passed from a lost connection to its replacement. */
typedef struct {
    uint64_t instance; /* distinguishes processes that use the same kit */
    bool has_connected;
    bool was_attached; /* to its job, which the broker must therefore have stored */
} fedmq_reconnect_state_t;

typedef enum {
    FEDMQ_CONNECTION_DOWN,
    FEDMQ_CONNECTION_PROBING,
    FEDMQ_CONNECTION_CONNECTING,
    FEDMQ_CONNECTION_UP,
    FEDMQ_CONNECTION_CLOSED, /* permanently, because of `failure` */
} fedmq_connection_state_t;

struct fedmq_client_connection {
    fedmq_options_t options; /* whose strings are invalid after open */
    fedmq_kit_t kit;
    char *kit_path; /* nullptr unless the kit is a file */
    fedmq_name_t job;
    bool is_in_process;
    const fedmq_connection_callbacks_t *callbacks;
    void *owner;
    fedmq_reconnect_state_t reconnect;

    /* control_channel.c */
    fedmq_connection_state_t state;
    fedmq_error_t failure; /* the reason that `state` is not FEDMQ_CONNECTION_UP */
    fedmq_target_t target;
    fedmq_connect_attempt_t control;
    unsigned failed_attempt_count, failed_handshake_count;
    size_t unreachable_count; /* consecutive addresses that accepted no connection */
    uint64_t next_attempt_ms, deadline_ms, max_handshake_ms;
    bool has_greeting, has_welcome;
    uint64_t heartbeat_ms, next_ping_ms, last_receive_ms;
    fedmq_transfer_manager_t transfers;
    fedmq_receipt_cache_t receipts;

    /* client_connection.c */
    pid_t pid;
    pthread_mutex_t lock;
    pthread_cond_t state_changed, heartbeat_wakeup;
    pthread_t heartbeat_thread;
    int wakeup_fd;
    size_t waiter_count;
    bool is_woken; /* since the polling thread's last step */
    bool is_polling, has_heartbeat_thread, is_heartbeat_parked;
};

/* Reads the kit and connects. Destroy `self` even if this fails. */
bool fedmq_client_connection_open(fedmq_client_connection_t *self, const fedmq_options_t *options,
                                  const fedmq_connection_callbacks_t *callbacks, void *owner,
                                  fedmq_reconnect_state_t reconnect, fedmq_error_t *err);

/* Without the lock: closes the sockets and joins `heartbeat_thread`. Later waits fail. */
void fedmq_client_connection_shutdown(fedmq_client_connection_t *self);
void fedmq_client_connection_destroy(fedmq_client_connection_t *self);

/* Returns `self`. Fails in a forked child, where a thread that is gone may hold the lock. */
fedmq_client_connection_t *fedmq_client_connection_lock(fedmq_client_connection_t *self,
                                                        fedmq_error_t *err);
void fedmq_client_connection_unlock(fedmq_client_connection_t *self);
bool fedmq_client_connection_is_inherited(const fedmq_client_connection_t *self);

/* For a local variable with the result of locking: unlocks when its scope ends. */
#define FEDMQ_AUTO_UNLOCK FEDMQ_AUTO(fedmq_unlock_variable)
void fedmq_unlock_variable(fedmq_client_connection_t **self_p);

typedef struct {
    bool (*is_satisfied)(void *subject);
    void *subject;
    uint64_t timeout_ms;     /* 0: none */
    bool is_uninterruptible; /* `options.interrupted` is not called */
} fedmq_wait_t;

/* Releases the lock while sleeping. Fails on a closed connection, unless `wait` is satisfied. */
bool fedmq_client_connection_wait(fedmq_client_connection_t *self, fedmq_wait_t wait,
                                  fedmq_error_t *err);

/* The condition of a wait for `*flag` to become true. */
fedmq_wait_t fedmq_until_set(bool *flag);

/* Makes the waiting threads evaluate their conditions again. */
void fedmq_client_connection_wake(fedmq_client_connection_t *self);

/* Consumes `builder`. The message is dropped if the connection is not up. */
void fedmq_client_connection_send(fedmq_client_connection_t *self,
                                  fedmq_message_builder_t *builder);

/* Also fails if the message is too large or the connection is closed. */
bool fedmq_client_connection_send_checked(fedmq_client_connection_t *self,
                                          fedmq_message_builder_t *builder, fedmq_error_t *err);

/* Closes the connection permanently. Only the first `error` is kept. */
void fedmq_client_connection_close(fedmq_client_connection_t *self, const fedmq_error_t *error);

void fedmq_client_connection_log(fedmq_client_connection_t *self, fedmq_level_t level,
                                 const char *format, ...) FEDMQ_PRINTF(3);
#define fedmq_client_connection_warn(self, ...)                                                    \
    fedmq_client_connection_log(self, FEDMQ_LOG_WARNING, __VA_ARGS__)

/* The inactivity timeout of the connection and of its transfers. */
uint64_t fedmq_client_connection_get_timeout_ms(const fedmq_client_connection_t *self);

/* For the polling thread: processes pending events, and returns the time of the next step. */
uint64_t fedmq_client_connection_step(fedmq_client_connection_t *self);

void fedmq_put_process_info(fedmq_message_builder_t *hello);
