/* Bearer token authentication. */
#pragma once

#include "common/kit.h"

/* Returns the token in DIRECTORY/http.token, which is created if missing. The caller frees it. */
char *fedmq_token_load(const char *directory, fedmq_error_t *err);

/* Returns the dashboard's URL, with `token` in the fragment, which a browser does not send. The
 * caller frees the result. */
char *fedmq_token_format_url(const char *token, const fedmq_address_t *listener);

/* `authorization` is the request's header, or nullptr. Compares in constant time. */
bool fedmq_token_is_authorized(const char *token, const char *authorization);
