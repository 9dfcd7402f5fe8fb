/* Tensor lookup and layout comparison. */
#include "common/alloc.h"
#include "common/tensor/layout.h"
#include "common/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MAX_EXAMPLES = 3 };

static int compare_name(const void *name, const void *entry)
{
    return strcmp(name, (*(const fedmq_entry_t *const *)entry)->name);
}

const fedmq_entry_t *fedmq_layout_find(const fedmq_layout_t *self, const char *name)
{
    const fedmq_entry_t *const *found = bsearch(name, self->sorted_entries, self->count,
                                                sizeof(const fedmq_entry_t *), compare_name);
    return found ? *found : nullptr;
}

static int compare_offset(const void *offset_p, const void *entry_p)
{
    size_t offset = *(const size_t *)offset_p;
    const fedmq_entry_t *entry = entry_p;
    return offset < entry->offset ? -1 : offset - entry->offset >= entry->bytes;
}

const fedmq_entry_t *fedmq_layout_locate(const fedmq_layout_t *self, size_t offset)
{
    return bsearch(&offset, self->entries, self->count, sizeof *self->entries, compare_offset);
}

bool fedmq_layout_equal(const fedmq_layout_t *self, const fedmq_layout_t *other)
{
    return memcmp(self->id, other->id, sizeof self->id) == 0;
}

/* The tensors that differ in one way. Three of these fit in an error, with its context. */
typedef struct {
    const char *kind;
    size_t count;
    char examples[256];
} difference_t;

static FEDMQ_PRINTF(3) void append_text(char *text, size_t capacity, const char *format, ...)
{
    size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, capacity - length, format, arguments);
    va_end(arguments);
}

static void append_shape(char *text, size_t capacity, const char *prefix,
                         const fedmq_entry_t *entry)
{
    append_text(text, capacity, "%s %s [", prefix, fedmq_dtype_name(entry->declared_dtype));
    for (size_t axis = 0; axis < entry->rank; axis++)
        append_text(text, capacity, "%s%" PRIu64, axis > 0 ? ", " : "", entry->shape[axis]);
    append_text(text, capacity, "]");
}

/* If `expected` is not nullptr, the example shows both types and shapes. */
static void add_difference(difference_t *self, const fedmq_entry_t *entry,
                           const fedmq_entry_t *expected)
{
    size_t capacity = sizeof self->examples;
    if (self->count == MAX_EXAMPLES)
        append_text(self->examples, capacity, ", ...");
    if (self->count++ >= MAX_EXAMPLES)
        return;
    append_text(self->examples, capacity, "%s\"%.160s\"", self->count > 1 ? ", " : "", entry->name);
    if (expected) {
        append_shape(self->examples, capacity, " is", entry);
        append_shape(self->examples, capacity, " instead of", expected);
    }
}

static bool compare_layouts(const fedmq_layout_t *self, const fedmq_layout_t *actual,
                            bool requires_all, fedmq_error_t *err)
{
    difference_t missing = {.kind = "missing"};
    difference_t unexpected = {.kind = "unexpected"};
    difference_t mismatched = {.kind = "of another type or shape"};
    for (size_t i = 0; requires_all && i < self->count; i++)
        if (!fedmq_layout_find(actual, self->sorted_entries[i]->name))
            add_difference(&missing, self->sorted_entries[i], nullptr);
    for (size_t i = 0; i < actual->count; i++) {
        fedmq_tensor_t tensor = fedmq_entry_get_tensor(actual->sorted_entries[i], nullptr);
        const fedmq_entry_t *expected = fedmq_layout_find(self, tensor.name);
        if (!expected || !fedmq_entry_matches(expected, &tensor))
            add_difference(expected ? &mismatched : &unexpected, actual->sorted_entries[i],
                           expected);
    }
    const difference_t *differences[] = {&missing, &unexpected, &mismatched};
    char text[sizeof err->text] = "";
    for (size_t i = 0; i < FEDMQ_COUNT(differences); i++) {
        const difference_t *difference = differences[i];
        if (difference->count > 0)
            append_text(text, sizeof text, "%s%zu %s (%s)", *text ? "; " : "", difference->count,
                        difference->kind, difference->examples);
    }
    return !*text || fedmq_reject_text(err, "the tensors differ: %s", text);
}

bool fedmq_layout_expect_update(const fedmq_layout_t *self, const fedmq_layout_t *update,
                                fedmq_error_t *err)
{
    return fedmq_layout_expect(self, update, err) ||
           fedmq_fail(err, err->code,
                      "%s. Reply with the task's names, types and shapes, or make the job's model "
                      "from the sites' network",
                      err->text);
}

bool fedmq_layout_expect(const fedmq_layout_t *self, const fedmq_layout_t *actual,
                         fedmq_error_t *err)
{
    return fedmq_layout_equal(self, actual) || compare_layouts(self, actual, true, err);
}

bool fedmq_layout_expect_subset(const fedmq_layout_t *self, const fedmq_layout_t *actual,
                                fedmq_error_t *err)
{
    return compare_layouts(self, actual, false, err);
}
