/* The input as a job file, and as the JSON that a broker is sent. */
#include "broker/controllers/settings.h"
#include "cli/yaml_file.h"
#include "common/limits.h"
#include "tests/fuzz/memory_file.h"

#include <string.h>

/* The broker must accept what the command accepted, and parse the same settings. */
static void check_broker_agrees(const fedmq_settings_t *settings)
{
    char *text = fedmq_json_format(settings->json);
    fedmq_settings_t parsed;
    bool ok = fedmq_settings_parse(&parsed, text, &(fedmq_error_t){});
    assert(ok ? json_equal(parsed.json, settings->json) : strlen(text) > FEDMQ_MAX_JSON_BYTES);
    fedmq_settings_clear(&parsed);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fedmq_yaml_file_t file;
    fedmq_settings_t settings = {};
    const char *invalid_key;
    fedmq_error_t err;
    if (fedmq_yaml_file_load(&file, write_memory_file(data, bytes), &fedmq_settings_schema, &err)) {
        if (fedmq_settings_read(&settings, file.root, &invalid_key, &err))
            check_broker_agrees(&settings);
        else
            fedmq_yaml_file_add_context(&file, invalid_key, &err);
    }
    fedmq_settings_clear(&settings);
    fedmq_yaml_file_close(&file);

    char *text = strndup((const char *)data, bytes);
    fedmq_settings_parse(&settings, text, &err);
    fedmq_settings_clear(&settings);
    free(text);
    return 0;
}
