/* Shows progress on stderr: a bar on a terminal, and otherwise a line every few seconds. An
 * operation that ends quickly shows nothing. Thread-safe. */
#pragma once

#include <stdint.h>

/* Zero-initialize the private fields. */
typedef struct {
    const char *label;
    bool counts_bytes;
    /* Private */
    uint64_t next_draw_ms;
    bool is_drawn;
} fedmq_progress_t;

/* A `progress` callback for fedmq_options_t; `progress` is a fedmq_progress_t. Erases the bar when
 * `done` reaches `total`. */
void fedmq_progress_update(uint64_t done, uint64_t total, void *progress);

/* Erases the bar until the next update, so that other text can be printed. */
void fedmq_progress_clear(fedmq_progress_t *self);

typedef struct {
    char text[24];
} fedmq_byte_count_text_t;

/* As in "512 B" or "97.5 MB". */
fedmq_byte_count_text_t fedmq_format_byte_count(uint64_t bytes);
