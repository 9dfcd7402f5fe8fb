#include "cli/report.h"

#include "common/alloc.h"
#include "common/text.h"

#include <string.h>

enum { MAX_METRICS_PER_LINE = 8, COLUMN_GAP = 2 };

const char *fedmq_get_json_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key)) ?: "";
}

double fedmq_get_json_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

void fedmq_print_line(FILE *stream, char *text)
{
    fprintf(stream, "%s\n", fedmq_sanitize_text(text));
    free(text);
}

bool fedmq_print_json(const char *json)
{
    for (const uint8_t *byte = (const uint8_t *)json; *byte; byte++) {
        bool is_c1_control = byte[0] == 0xC2 && byte[1] >= 0x80 && byte[1] < 0xA0;
        byte += is_c1_control;
        if ((is_c1_control || *byte == 0x7F ? printf("\\u%04x", *byte) : putchar(*byte)) < 0)
            return false;
    }
    return putchar('\n') != EOF;
}

static int count_characters(const char *text)
{
    int count = 0;
    for (; *text; text++)
        count += (*text & 0xC0) != 0x80;
    return count;
}

static void print_row(const json_t *row, const int *widths, const char *indent)
{
    fputs(indent, stdout);
    int padding = 0; /* printed before the next nonempty cell, so that no line ends in spaces */
    for (size_t i = 0; i < json_array_size(row); i++) {
        const char *text = json_string_value(json_array_get(row, i));
        if (*text) {
            printf("%*s%s", padding, "", text);
            padding = 0;
        }
        padding += widths[i] - count_characters(text) + COLUMN_GAP;
    }
    putchar('\n');
}

void fedmq_print_table(json_t *rows, const char *indent)
{
    FEDMQ_AUTO_FREE int *widths =
        fedmq_alloc(json_array_size(json_array_get(rows, 0)), sizeof *widths);
    size_t index, column;
    json_t *row, *cell;
    json_array_foreach (rows, index, row)
        json_array_foreach (row, column, cell) {
            FEDMQ_AUTO_FREE char *text = fedmq_sanitize_text(fedmq_strdup(json_string_value(cell)));
            json_string_set(cell, text);
            widths[column] = FEDMQ_MAX(widths[column], count_characters(text));
        }
    if (json_array_size(rows) > 1)
        json_array_foreach (rows, index, row)
            print_row(row, widths, indent);
    json_decref(rows);
}

static json_t *format_number(const char *format, const json_t *value)
{
    return json_is_number(value) ? json_sprintf(format, json_number_value(value))
                                 : json_string("-");
}

void fedmq_print_task(FILE *stream, const char *indent, const json_t *task)
{
    char *line = fedmq_format(
        "%sround %.0f %s: %s, %.0f accepted, %.3g s", indent, fedmq_get_json_number(task, "round"),
        fedmq_get_json_text(task, "task"), fedmq_get_json_text(task, "status"),
        fedmq_get_json_number(task, "accepted"), fedmq_get_json_number(task, "seconds"));
    size_t index = 0;
    const char *name;
    json_t *item;
    json_object_foreach (json_object_get(task, "metrics"), name, item) {
        json_auto_t *value = format_number("%.6g", item);
        char *extended = index < MAX_METRICS_PER_LINE
                             ? fedmq_format("%s, %s %s", line, name, json_string_value(value))
                             : fedmq_format("%s, ...", line);
        free(line);
        line = extended;
        if (index++ == MAX_METRICS_PER_LINE)
            break;
    }
    fedmq_print_line(stream, line);
    const char *warning = fedmq_get_json_text(task, "warning");
    if (*warning)
        fedmq_print_line(stream, fedmq_format("%s  warning: %s", indent, warning));
    json_array_foreach (json_object_get(task, "left_out"), index, item)
        fedmq_print_line(stream, fedmq_format("%s  left out %s: %s", indent,
                                              fedmq_get_json_text(item, "site"),
                                              fedmq_get_json_text(item, "cause")));
}

/* An evaluation that is repeated after a restart replaces the earlier result. */
void fedmq_collect_evaluation(const char *line, void *evaluations)
{
    json_auto_t *task = evaluations ? json_loads(line, 0, nullptr) : nullptr;
    if (strcmp(fedmq_get_json_text(task, "task"), "evaluate") == 0) {
        const char *model = fedmq_get_json_text(task, "model");
        FEDMQ_AUTO_FREE char *label =
            *model ? fedmq_strdup(model)
                   : fedmq_format("round %.0f", fedmq_get_json_number(task, "round"));
        json_object_set(evaluations, label, task);
    }
}

/* The keys of `columns` are the metric names. `result` has the row's "weight" and "metrics". */
static void add_row(json_t *rows, json_t *columns, const char *model, const char *site,
                    const json_t *result)
{
    json_t *row =
        json_pack("[sso]", model, site, format_number("%.15g", json_object_get(result, "weight")));
    const json_t *metrics = json_object_get(result, "metrics"), *unused;
    const char *name;
    json_object_foreach (columns, name, unused)
        json_array_append_new(row, format_number("%.6g", json_object_get(metrics, name)));
    json_array_append_new(rows, row);
}

void fedmq_print_evaluations(json_t *evaluations)
{
    const char *model, *name;
    json_t *task, *item;
    json_auto_t *columns = json_object();
    json_object_foreach (evaluations, model, task) {
        json_object_foreach (json_object_get(task, "sites"), name, item)
            json_object_update_missing(columns, json_object_get(item, "metrics"));
        /* With secure aggregation, a task has only the means. */
        json_object_update_missing(columns, json_object_get(task, "metrics"));
    }

    json_t *rows = json_pack("[[sss]]", "MODEL", "SITE", "WEIGHT");
    json_object_foreach (columns, name, item)
        json_array_append_new(json_array_get(rows, 0), json_string(name));
    json_object_foreach (evaluations, model, task) {
        json_object_foreach (json_object_get(task, "sites"), name, item)
            add_row(rows, columns, model, name, item);
        size_t index;
        json_array_foreach (json_object_get(task, "left_out"), index, item)
            add_row(rows, columns, model, fedmq_get_json_text(item, "site"), nullptr);
        add_row(rows, columns, model, "(mean)", task);
    }
    fedmq_print_table(rows, "");
    json_decref(evaluations);
}
