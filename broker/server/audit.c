/* Writes audit.jsonl. The file is opened for each line, so it can be rotated by renaming. */
#include "broker/server/internal.h"
#include "common/jsonl_log.h"

void fedmq_write_audit(const fedmq_broker_t *broker, const char *identity, const char *action,
                       const char *subject, const fedmq_error_t *denial)
{
    fedmq_error_t err = denial ? *denial : (fedmq_error_t){};
    json_auto_t *entry =
        json_pack("{ss ss ss ss*}", "who", identity, "action", action, "subject", subject,
                  "refused", denial ? fedmq_sanitize_text(err.text) : nullptr);
    int file = fedmq_jsonl_log_open(broker->audit_path, &err);
    if (file < 0 || !fedmq_jsonl_log_append(file, json_incref(entry), &err))
        fedmq_log(FEDMQ_LOG_ERROR, "the audit log lacks \"%s: %s %s\": %s", identity, action,
                  subject, err.text);
    if (file >= 0)
        close(file);
}
