/* One secure sum among three sites, whose messages the input corrupts. The first byte selects
 * whether the sites require secure aggregation. Each following edit is a message number, an offset
 * and a new byte. */
#include "tests/unit/secure_fixture.h"

#include <assert.h>
#include <math.h>

enum { SITES = 3, EDIT_BYTES = 4 };

typedef struct {
    const uint8_t *edits;
    size_t count;
    unsigned message_number;
} script_t;

static void corrupt_message(secure_fixture_t *fixture, size_t, bool, msgpack_sbuffer *message)
{
    script_t *script = fixture->user;
    for (size_t i = 0; i < script->count; i++) {
        const uint8_t *edit = script->edits + i * EDIT_BYTES;
        if (edit[0] % 32 == script->message_number)
            message->data[(size_t)(edit[1] | edit[2] << 8) % message->size] = (char)edit[3];
    }
    script->message_number++;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (bytes == 0)
        return 0;
    bool has_policy = data[0] & 1;
    script_t script = {data + 1, (bytes - 1) / EDIT_BYTES, 0};
    secure_fixture_t *fixture = secure_fixture_new(
        (secure_fixture_options_t){SITES, 8, {.threshold = 2 + has_policy}, has_policy});
    fixture->tamper = corrupt_message;
    fixture->user = &script;
    fedmq_error_t err;
    double error = secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err)
                       ? secure_fixture_measure_error(fixture, &err)
                       : NAN;
    assert(script.count > 0 || error <= 0x1p-20);
    assert(fixture->share_response_count <= SITES);
    secure_fixture_destroy(fixture);
    return 0;
}
