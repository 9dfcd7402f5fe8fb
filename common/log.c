#include "common/log.h"

#include "common/alloc.h"
#include "common/text.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum { MAX_LINES_PER_SECOND = 10 };

static bool is_json;

void fedmq_log_use_json(void)
{
    is_json = true;
}

bool fedmq_log_is_json(void)
{
    return is_json;
}

static void write_json_line(const char *timestamp, fedmq_level_t level, const char *text)
{
    static const char *const names[] = {
        [FEDMQ_LOG_INFO] = "info", [FEDMQ_LOG_WARNING] = "warning", [FEDMQ_LOG_ERROR] = "error"};
    json_auto_t *object =
        json_pack("{ssssss}", "time", timestamp, "level", names[level], "message", text);
    FEDMQ_AUTO_FREE char *line = json_dumps(object, JSON_COMPACT);
    fprintf(stderr, "%s\n", line);
}

static void write_line(fedmq_level_t level, const char *format, va_list arguments)
{
    static const char *const labels[] = {
        [FEDMQ_LOG_INFO] = "", [FEDMQ_LOG_WARNING] = "warning: ", [FEDMQ_LOG_ERROR] = "error: "};
    char text[2048];
    vsnprintf(text, sizeof text, format, arguments);

    char timestamp[32];
    time_t now = time(nullptr);
    strftime(timestamp, sizeof timestamp, "%FT%TZ", gmtime_r(&now, &(struct tm){}));
    if (is_json)
        write_json_line(timestamp, level, fedmq_sanitize_text(text));
    else
        fprintf(stderr, "%s %s%s\n", timestamp, labels[level], fedmq_sanitize_text(text));
}

void fedmq_log(fedmq_level_t level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(level, format, arguments);
    va_end(arguments);
}

/* Each format has its own count, so that a frequent line cannot suppress the others. */
static bool is_over_rate_limit(const char *format)
{
    static thread_local struct {
        time_t second;
        const char *formats[16]; /* any further formats share the last count */
        unsigned line_counts[16];
    } window;
    time_t now = time(nullptr);
    if (now != window.second)
        window = (typeof(window)){.second = now};
    size_t index = 0;
    while (index + 1 < FEDMQ_COUNT(window.formats) && window.formats[index] &&
           window.formats[index] != format)
        index++;
    window.formats[index] = format;
    return window.line_counts[index]++ >= MAX_LINES_PER_SECOND;
}

void fedmq_log_rate_limited(fedmq_level_t level, const char *format, ...)
{
    if (is_over_rate_limit(format))
        return;
    va_list arguments;
    va_start(arguments, format);
    write_line(level, format, arguments);
    va_end(arguments);
}
