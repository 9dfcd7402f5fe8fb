#include "broker/http/auth.h"

#include "common/alloc.h"
#include "common/file.h"

#include <ctype.h>
#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SCHEME "Bearer "
#define WHITESPACE " \t\r\n"

enum { MIN_TOKEN_BYTES = 16, MAX_TOKEN_BYTES = 512, RANDOM_BYTES = 24 };

/* Writes no newline, since the Prometheus Operator sends every byte of a Secret. */
static bool create_token(const char *path, fedmq_error_t *err)
{
    uint8_t random[RANDOM_BYTES];
    char token[2 * RANDOM_BYTES + 1];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(token, sizeof token, random, sizeof random);
    return fedmq_file_replace(path, 0600, token, strlen(token), err);
}

static bool read_token(const char *path, char **token_p, fedmq_error_t *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fedmq_fail_errno(err, "cannot read %s", path);
    char text[2 * MAX_TOKEN_BYTES] = "", *token = text;
    size_t file_bytes = fread(text, 1, sizeof text - 1, file), bytes = 0;
    bool is_read = !ferror(file) || fedmq_fail_errno(err, "cannot read %s", path);
    fclose(file);
    if (!is_read)
        return false;
    if (strncmp(token, FEDMQ_BYTE_ORDER_MARK, strlen(FEDMQ_BYTE_ORDER_MARK)) == 0)
        token += strlen(FEDMQ_BYTE_ORDER_MARK);
    token += strspn(token, WHITESPACE);
    while (token[bytes] > ' ' && token[bytes] <= '~')
        bytes++;
    if (bytes < MIN_TOKEN_BYTES || bytes > MAX_TOKEN_BYTES ||
        token + bytes + strspn(token + bytes, WHITESPACE) != text + file_bytes)
        return fedmq_reject(
            err, "%s must contain one token of %d to %d ASCII characters, without spaces", path,
            MIN_TOKEN_BYTES, MAX_TOKEN_BYTES);
    *token_p = fedmq_format("%.*s", (int)bytes, token);
    return true;
}

char *fedmq_token_load(const char *directory, fedmq_error_t *err)
{
    char *path = fedmq_format("%s/http.token", directory), *token = nullptr;
    /* A dangling link to a secret is an error, and is not replaced. */
    bool is_missing = lstat(path, &(struct stat){}) != 0 && errno == ENOENT;
    if (!is_missing || create_token(path, err))
        read_token(path, &token, err);
    free(path);
    return token;
}

char *fedmq_token_format_url(const char *token, const fedmq_address_t *listener)
{
    char encoded[3 * MAX_TOKEN_BYTES + 1] = "", *end = encoded;
    for (; *token; token++)
        end +=
            snprintf(end, sizeof "%00", isalnum((unsigned char)*token) ? "%c" : "%%%02X", *token);
    fedmq_address_t address = *listener;
    if (strcmp(address.host, "*") == 0)
        snprintf(address.host, sizeof address.host, "127.0.0.1");
    char *authority = fedmq_address_format(&address);
    char *url = fedmq_format("http://%s/#token=%s", authority, encoded);
    free(authority);
    return url;
}

bool fedmq_token_is_authorized(const char *token, const char *authorization)
{
    if (!authorization || strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0)
        return false;
    /* Digests have equal lengths, so the comparison does not reveal the token's length. */
    const char *received = authorization + strlen(SCHEME);
    uint8_t expected[crypto_generichash_BYTES], actual[crypto_generichash_BYTES];
    crypto_generichash(expected, sizeof expected, (const uint8_t *)token, strlen(token), nullptr,
                       0);
    crypto_generichash(actual, sizeof actual, (const uint8_t *)received, strlen(received), nullptr,
                       0);
    return sodium_memcmp(actual, expected, sizeof actual) == 0;
}
