#include "broker/store/history.h"

#include "broker/store/internal.h"

#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SCAN_BYTES = 4096 };

struct fedmq_history {
    char *path;
    int fd;
    uint64_t bytes; /* the file's size; the last byte is always a newline */
};

/* Finds the start of the line that contains `offset`. */
static bool find_line_start(const fedmq_history_t *self, uint64_t offset, uint64_t *start,
                            fedmq_error_t *err)
{
    for (*start = offset; *start > 0;) {
        char block[SCAN_BYTES];
        size_t bytes = FEDMQ_MIN(*start, sizeof block);
        *start -= bytes;
        if (!fedmq_file_read(self->fd, self->path, *start, block, bytes, err))
            return false;
        const char *newline = memrchr(block, '\n', bytes);
        if (newline) {
            *start += (uint64_t)(newline - block) + 1;
            break;
        }
    }
    return true;
}

/* Advances *offset to the start of a line or the end of the file, unless it is at either. */
static bool skip_to_line_start(const fedmq_history_t *self, uint64_t *offset, fedmq_error_t *err)
{
    if (*offset == 0)
        return true;
    for (uint64_t position = *offset - 1; position < self->bytes; position += SCAN_BYTES) {
        char block[SCAN_BYTES];
        size_t bytes = FEDMQ_MIN(self->bytes - position, sizeof block);
        if (!fedmq_file_read(self->fd, self->path, position, block, bytes, err))
            return false;
        const char *newline = memchr(block, '\n', bytes);
        if (newline) {
            *offset = position + (uint64_t)(newline - block) + 1;
            return true;
        }
    }
    *offset = self->bytes;
    return true;
}

static char *read_text(const fedmq_history_t *self, uint64_t begin, uint64_t end,
                       fedmq_error_t *err)
{
    size_t bytes = end - begin;
    char *text = fedmq_alloc(bytes + 1, 1);
    if (!fedmq_file_read(self->fd, self->path, begin, text, bytes, err)) {
        free(text);
        return nullptr;
    }
    /* A power failure can leave NUL bytes, which would hide the following lines. */
    for (size_t position = strlen(text); position < bytes; position += strlen(text + position))
        text[position] = ' ';
    return text;
}

/* Reads the line whose newline is at `end` - 1, without the newline. */
static char *read_line_before(const fedmq_history_t *self, uint64_t end, uint64_t *start,
                              fedmq_error_t *err)
{
    return find_line_start(self, end - 1, start, err) ? read_text(self, *start, end - 1, err)
                                                      : nullptr;
}

static bool truncate_file(fedmq_history_t *self, uint64_t bytes, fedmq_error_t *err)
{
    if (bytes < self->bytes && ftruncate(self->fd, (off_t)bytes) != 0)
        return fedmq_fail_errno(err, "cannot write %s", self->path);
    self->bytes = bytes;
    return true;
}

static bool drop_incomplete_line(fedmq_history_t *self, fedmq_error_t *err)
{
    struct stat status;
    if (self->fd < 0 || fstat(self->fd, &status) != 0)
        return fedmq_fail_errno(err, "cannot open %s", self->path);
    self->bytes = (uint64_t)status.st_size;
    uint64_t start;
    return find_line_start(self, self->bytes, &start, err) && truncate_file(self, start, err);
}

char *fedmq_history_get_path(const fedmq_store_t *store, const char *job)
{
    return fedmq_strdup(store_get_job_path(store, job, STORE_HISTORY_FILE).text);
}

fedmq_history_t *fedmq_history_open(fedmq_store_t *store, const char *job, fedmq_error_t *err)
{
    if (!store_make_job_directory(store, job, err))
        return nullptr;
    fedmq_history_t *self = fedmq_alloc(1, sizeof *self);
    self->path = fedmq_history_get_path(store, job);
    self->fd = open(self->path, O_RDWR | O_CREAT | O_CLOEXEC, STORE_FILE_MODE);
    if (!drop_incomplete_line(self, err))
        fedmq_history_close(&self);
    return self;
}

void fedmq_history_close(fedmq_history_t **self_p)
{
    fedmq_history_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    if (self->fd >= 0)
        close(self->fd);
    free(self->path);
    free(self);
}

bool fedmq_history_append(fedmq_history_t *self, const char *line, fedmq_error_t *err)
{
    if (strchr(line, '\n'))
        return fedmq_reject(err, "a history line must not contain a newline");
    char *text = fedmq_format("%s\n", line);
    uint64_t start = self->bytes;
    self->bytes += strlen(text);
    fedmq_atomic_file_t file = {.path = self->path, .fd = self->fd};
    bool ok = fedmq_atomic_file_write(&file, start, text, strlen(text), err);
    free(text);
    /* If truncation fails too, the next append overwrites the partial line, or the next open drops
     * it. */
    if (!ok && !truncate_file(self, start, &(fedmq_error_t){}))
        self->bytes = start;
    return ok;
}

/* Returns NAN for a corrupt line. */
static double parse_round(const char *line)
{
    json_auto_t *object = json_loads(line, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, nullptr);
    const json_t *field = json_object_get(object, "ended_in_round");
    field = field ? field : json_object_get(object, "round");
    return json_is_number(field) ? json_number_value(field) : NAN;
}

bool fedmq_history_rewind(fedmq_history_t *self, uint64_t round, fedmq_error_t *err)
{
    uint64_t end = self->bytes;
    for (uint64_t start; end > 0; end = start) {
        char *line = read_line_before(self, end, &start, err);
        if (!line)
            return false;
        bool is_kept = parse_round(line) <= (double)round;
        free(line);
        if (is_kept)
            break;
    }
    return truncate_file(self, end, err);
}

bool fedmq_history_rewind_task(fedmq_history_t *self, uint64_t round, const char *task,
                               const char *model, fedmq_error_t *err)
{
    uint64_t kept_bytes = self->bytes;
    bool is_in_round = true;
    for (uint64_t end = self->bytes, start; end > 0 && is_in_round; end = start) {
        char *line = read_line_before(self, end, &start, err);
        if (!line)
            return false;
        json_auto_t *object = json_loads(line, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, nullptr);
        double line_round;
        const char *line_task, *line_model = "";
        is_in_round = json_unpack(object, "{sF ss s?s}", "round", &line_round, "task", &line_task,
                                  "model", &line_model) == 0 &&
                      line_round == (double)round;
        if (is_in_round && strcmp(line_task, task) == 0 && strcmp(line_model, model) == 0)
            kept_bytes = start;
        free(line);
    }
    return truncate_file(self, kept_bytes, err);
}

char *fedmq_history_read(fedmq_history_t *self, uint64_t *offset, size_t max_bytes,
                         fedmq_error_t *err)
{
    uint64_t begin = *offset;
    if (!skip_to_line_start(self, &begin, err))
        return nullptr;
    uint64_t end = begin + FEDMQ_MIN(FEDMQ_MAX(max_bytes, 1), self->bytes - begin);
    char *text = skip_to_line_start(self, &end, err) ? read_text(self, begin, end, err) : nullptr;
    if (text)
        *offset = end;
    return text;
}

char *fedmq_history_read_last(fedmq_history_t *self)
{
    uint64_t start;
    return self->bytes > 0 ? read_line_before(self, self->bytes, &start, &(fedmq_error_t){})
                           : nullptr;
}
