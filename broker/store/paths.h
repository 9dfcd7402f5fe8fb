/* Paths and directories. */
#pragma once

#include "common/error.h"

#include <limits.h>

enum { STORE_FILE_MODE = 0600, STORE_DIRECTORY_MODE = 0700 };

/* Long enough for any path in a directory that store_check_path accepts. */
typedef struct {
    char text[PATH_MAX];
} store_path_t;

bool store_check_path(const char *directory, fedmq_error_t *err);
store_path_t store_format_path(const char *format, ...) FEDMQ_PRINTF(1);
store_path_t store_join_path(const char *directory, const char *name);

/* True only for ENOENT. The caller that opens `path` reports other errors. */
bool store_is_missing(const char *path);

/* Creates `path` and its parents durably, unless they exist. */
bool store_make_directory(const char *path, fedmq_error_t *err);

/* Removes a file or a directory tree, if `path` exists. Follows no link. */
bool store_remove(const char *path, fedmq_error_t *err);

/* Calls `visit` for each entry but "." and "..", sorted by name, until a call fails. */
typedef bool store_visit_fn(const char *path, const char *name, void *user, fedmq_error_t *err);
bool store_visit_entries(const char *directory, store_visit_fn *visit, void *user,
                         fedmq_error_t *err);

/* Returns the descriptor that holds the lock of `directory`, or -1. */
int store_lock(const char *directory, fedmq_error_t *err);
