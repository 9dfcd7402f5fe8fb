#include "cli/progress.h"

#include "common/alloc.h"
#include "common/clock.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#define CLEAR_LINE "\r\x1B[K"
#define FULL_BAR "########################"

enum { BAR_COLUMNS = sizeof FULL_BAR - 1, BAR_PERIOD_MS = 200, LINE_PERIOD_MS = 5000 };

fedmq_byte_count_text_t fedmq_format_byte_count(uint64_t bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1000 && unit + 1 < FEDMQ_COUNT(units); unit++)
        value /= 1000;
    fedmq_byte_count_text_t result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit > 0, value, units[unit]);
    return result;
}

static fedmq_byte_count_text_t format_count(const fedmq_progress_t *self, uint64_t count)
{
    if (self->counts_bytes)
        return fedmq_format_byte_count(count);
    fedmq_byte_count_text_t result;
    snprintf(result.text, sizeof result.text, "%" PRIu64, count);
    return result;
}

static void draw_progress(fedmq_progress_t *self, uint64_t done, uint64_t total, bool is_terminal)
{
    double fraction = (double)done / (double)total;
    if (is_terminal)
        fprintf(stderr, CLEAR_LINE "%s [%-*.*s] ", self->label, BAR_COLUMNS,
                (int)(fraction * BAR_COLUMNS), FULL_BAR);
    else
        fprintf(stderr, "%s: ", self->label);
    fprintf(stderr, "%s of %s (%d%%)%s", format_count(self, done).text,
            format_count(self, total).text, (int)(fraction * 100), is_terminal ? "" : "\n");
    self->is_drawn = is_terminal;
}

/* The lock of stderr also guards `progress`. */
void fedmq_progress_update(uint64_t done, uint64_t total, void *progress)
{
    fedmq_progress_t *self = progress;
    uint64_t now_ms = fedmq_get_time_ms();
    flockfile(stderr);
    if (done >= total) {
        fedmq_progress_clear(self);
        self->next_draw_ms = 0;
    } else if (now_ms >= self->next_draw_ms) {
        bool is_terminal = isatty(STDERR_FILENO);
        if (self->next_draw_ms)
            draw_progress(self, done, total, is_terminal);
        self->next_draw_ms = now_ms + (is_terminal ? BAR_PERIOD_MS : LINE_PERIOD_MS);
    }
    funlockfile(stderr);
}

void fedmq_progress_clear(fedmq_progress_t *self)
{
    flockfile(stderr);
    if (self->is_drawn)
        fputs(CLEAR_LINE, stderr);
    self->is_drawn = false;
    funlockfile(stderr);
}
