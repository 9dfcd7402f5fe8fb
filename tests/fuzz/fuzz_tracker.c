/* A tracker request must parse identically however its bytes are split. */
#include "cli/xgboost/tracker_request.h"
#include "common/alloc.h"

#include <assert.h>
#include <string.h>

static bool read_in_chunks(fedmq_tracker_request_t *request, const uint8_t *data, size_t bytes,
                           size_t chunk_bytes)
{
    fedmq_error_t err;
    for (size_t offset = 0; offset < bytes; offset += chunk_bytes)
        if (!fedmq_tracker_request_read(request, data + offset,
                                        FEDMQ_MIN(chunk_bytes, bytes - offset), &err))
            return false;
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fedmq_tracker_request_t unsplit = {}, split = {};
    bool is_valid = read_in_chunks(&unsplit, data, bytes, bytes);
    assert(is_valid == read_in_chunks(&split, data, bytes, bytes % 7 + 1) &&
           unsplit.kind == split.kind);
    if (unsplit.kind != FEDMQ_TRACKER_REQUEST_INCOMPLETE)
        assert(is_valid && strcmp(unsplit.task_id, split.task_id) == 0);
    if (unsplit.kind == FEDMQ_TRACKER_REQUEST_START)
        assert(unsplit.port && unsplit.error_port);
    if (unsplit.kind >= FEDMQ_TRACKER_REQUEST_ERROR)
        assert(strcmp(unsplit.text, split.text) == 0);
    fedmq_tracker_request_clear(&unsplit);
    fedmq_tracker_request_clear(&split);
    return 0;
}
