#include "common/socks.h"

#include "common/alloc.h"

#include <stdio.h>
#include <string.h>

enum { DEFAULT_PORT = 1080 };

/* With either scheme, the proxy resolves host names. */
static const char *skip_scheme(const char *text)
{
    static const char *const schemes[] = {"socks5://", "socks5h://"};
    for (size_t i = 0; i < FEDMQ_COUNT(schemes); i++)
        if (strncasecmp(text, schemes[i], strlen(schemes[i])) == 0)
            return text + strlen(schemes[i]);
    return text;
}

static bool copy_text(char *destination, size_t capacity_bytes, const char *begin, const char *end)
{
    return (size_t)snprintf(destination, capacity_bytes, "%.*s", (int)(end - begin), begin) <
           capacity_bytes;
}

static bool parse_credentials(const char *text, const char *end, fedmq_socks_t *socks)
{
    const char *colon = strchrnul(text, ':');
    return colon > text && colon + 1 < end && strncmp(colon, "://", strlen("://")) != 0 &&
           copy_text(socks->user, sizeof socks->user, text, colon) &&
           copy_text(socks->password, sizeof socks->password, colon + 1, end);
}

bool fedmq_socks_parse(const char *text, fedmq_socks_t *socks, fedmq_error_t *err)
{
    *socks = (fedmq_socks_t){};
    if (!*text)
        return true;
    text = skip_scheme(text);
    const char *at_sign = strrchr(text, '@');
    if ((at_sign && !parse_credentials(text, at_sign, socks)) ||
        !fedmq_address_parse_authority(at_sign ? at_sign + 1 : text, DEFAULT_PORT,
                                       &socks->address) ||
        socks->address.path[0])
        return fedmq_reject(err,
                            "FEDMQ_SOCKS_PROXY must be HOST:PORT or USER:PASSWORD@HOST:PORT, with "
                            "or without socks5:// before it");
    return true;
}

bool fedmq_socks_from_environment(fedmq_socks_t *socks, fedmq_error_t *err)
{
    return fedmq_socks_parse(getenv("FEDMQ_SOCKS_PROXY") ?: "", socks, err);
}
