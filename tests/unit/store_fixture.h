/* Runs each test inside a new state directory. */
#pragma once

#include "broker/store/history.h"
#include "common/alloc.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#define LATEST "jobs/job/model.safetensors"
#define PREVIOUS LATEST ".previous"
#define IDS LATEST ".ids"
#define HISTORY "jobs/job/history.jsonl"

#define STORE_TEST(name) cmocka_unit_test_setup_teardown(name, enter_directory, leave_directory)

/* Value counts. A large model is written with O_DIRECT, and ends in a partial block. */
enum { SMALL_COUNT = 5, LARGE_COUNT = 600001 };

extern fedmq_store_t *store; /* the working directory, with the site "a" and the job "job" */
extern fedmq_error_t err;
extern const fedmq_address_t address;

int enter_directory(void **state);
int leave_directory(void **state);
void reopen_store(void);

/* The values and the id depend only on `round`. The caller releases the params. */
fedmq_snapshot_t make_model(uint64_t round, size_t value_count, const char *metadata);
bool save_round(uint64_t round, size_t value_count);

/* Loads the job's model, checks that it matches save_round's, and returns its round. */
uint64_t load_round(void);

bool save_job_state(const char *job, fedmq_job_state_t state);

/* Returns the sorted names, each followed by a space. Valid until the next call. */
const char *list_directory(const char *directory);

/* The result is NUL-terminated. The caller frees it. */
char *read_file(const char *path, size_t *bytes);
void write_text(const char *path, const char *text);
void flip_bits(const char *path, size_t offset, uint8_t mask);

void assert_contains(const char *text, const char *part);
void assert_error(fedmq_code_t code, const char *part);
