#include "common/jsonl_log.h"

#include "common/alloc.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>

int fedmq_jsonl_log_open(const char *path, fedmq_error_t *err)
{
    int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        fedmq_fail_errno(err, "cannot open %s", path);
    return fd;
}

bool fedmq_jsonl_log_append(int fd, json_t *fields, fedmq_error_t *err)
{
    char prefix[64];
    size_t prefix_bytes = strftime(prefix, sizeof prefix, "{\"version\":1,\"time\":\"%FT%TZ\",",
                                   gmtime_r(&(time_t){time(nullptr)}, &(struct tm){}));
    FEDMQ_AUTO_FREE char *body = json_dumps(fields, JSON_COMPACT | JSON_EMBED);
    json_decref(fields);
    if (!body)
        return fedmq_reject(err, "an entry is not valid JSON");
    size_t body_bytes = strlen(body);
    errno = ENOSPC; /* reported for a short write */
    return writev(fd, (struct iovec[]){{prefix, prefix_bytes}, {body, body_bytes}, {"}\n", 2}},
                  3) == (ssize_t)(prefix_bytes + body_bytes + 2) ||
           fedmq_fail_errno(err, "cannot write");
}
