/* A job's history.jsonl: one JSON object per line, each with a "round". One thread at a time. */
#pragma once

#include "broker/store/store.h"

typedef struct fedmq_history fedmq_history_t;

/* For readers of the file. The caller frees the result. */
char *fedmq_history_get_path(const fedmq_store_t *store, const char *job);

/* Creates the file if it is missing, and drops a last line that a crash left incomplete. */
fedmq_history_t *fedmq_history_open(fedmq_store_t *store, const char *job, fedmq_error_t *err);
void fedmq_history_close(fedmq_history_t **self_p);

/* Appends `line`, which has no newline, with one write and no sync: saving a model syncs the job's
 * history first. A failure leaves no partial line. */
bool fedmq_history_append(fedmq_history_t *self, const char *line, fedmq_error_t *err);

/* Drops the trailing lines whose round is above `round`, since those rounds will be repeated. */
bool fedmq_history_rewind(fedmq_history_t *self, uint64_t round, fedmq_error_t *err);

/* If the last round is `round`, truncates the file before that round's first line with this `task`
 * and `model`. `model` is "" for a line without one. */
bool fedmq_history_rewind_task(fedmq_history_t *self, uint64_t round, const char *task,
                               const char *model, fedmq_error_t *err);

/* Reads complete lines from the first line start at or after *offset, and advances *offset. Returns
 * about `max_bytes`, at least one line, or "" at the end. The caller frees the result. */
char *fedmq_history_read(fedmq_history_t *self, uint64_t *offset, size_t max_bytes,
                         fedmq_error_t *err);

/* Returns nullptr if the file is empty or unreadable. The caller frees the result. */
char *fedmq_history_read_last(fedmq_history_t *self);
