#include "worker/rank.h"

#include "common/alloc.h"
#include "common/wire/collective_call.h"

void fedmq_rank_destroy(fedmq_rank_t *self)
{
    free((char *)self->place.config);
    fedmq_buffer_release(&self->owned_result);
}

void fedmq_rank_put_hello(fedmq_rank_t *self, fedmq_message_builder_t *hello)
{
    fedmq_put_uint(hello, "group", self->group);
    self->can_send = false;
}

/* Also repeats the message after a reconnection; the broker ignores duplicates. */
static void send_pending(fedmq_rank_t *self)
{
    if (!self->can_send)
        return;
    if (self->state == FEDMQ_RANK_CALLING && !fedmq_rank_has_result(self)) {
        auto builder = fedmq_begin_message("call");
        fedmq_put_collective_call(&builder, &self->call);
        fedmq_transfer_manager_offer(&self->connection->transfers, &builder,
                                     fedmq_memory_stream_new(&self->values), self->call_count);
        fedmq_client_connection_send(self->connection, &builder);
    } else if (self->state == FEDMQ_RANK_LEAVING) {
        auto builder = fedmq_begin_message("done");
        fedmq_put_uint(&builder, "exit_code", self->exit_code);
        fedmq_client_connection_send(self->connection, &builder);
    }
}

static void on_configure(fedmq_rank_t *self, fedmq_value_t fields)
{
    if (!self->group) {
        self->group = fedmq_get_uint(fields, "group");
        self->site_timeout_ms = fedmq_get_uint(fields, "site_timeout_ms");
        free((char *)self->place.config);
        self->place =
            (fedmq_place_t){.rank = fedmq_get_choice(fields, "rank", FEDMQ_MAX_SITES),
                            .world_size = fedmq_get_choice(fields, "world_size", FEDMQ_MAX_SITES),
                            .config = fedmq_strdup(fedmq_get_required_text(fields, "config"))};
    }
    auto builder = fedmq_begin_message("configured");
    fedmq_put_uint(&builder, "calls", self->call_count);
    fedmq_client_connection_send(self->connection, &builder);
}

static void on_start(fedmq_rank_t *self)
{
    self->is_started = self->can_send = true;
    auto builder = fedmq_begin_message("started");
    fedmq_client_connection_send(self->connection, &builder);
    send_pending(self);
}

static bool allocate_result(fedmq_rank_t *self, uint64_t bytes, fedmq_error_t *err)
{
    bool is_expected = self->result.data ? bytes == self->result.bytes
                                         : bytes <= FEDMQ_MAX_COLLECTIVE_BYTES &&
                                               bytes % fedmq_dtype_bytes(self->call.dtype) == 0;
    if (!is_expected)
        return fedmq_reject(err, "the broker's result has the wrong length");
    if (self->result.data)
        return true;
    if (!fedmq_buffer_reserve(&self->owned_result, bytes, err))
        return false;
    self->result = fedmq_buffer_borrow(self->owned_result->data, bytes);
    return true;
}

static bool on_result(fedmq_rank_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    if (self->state != FEDMQ_RANK_CALLING ||
        fedmq_get_uint(fields, "sequence") != self->call.sequence)
        return true;
    if (!fedmq_collective_call_needs_result(&self->call)) {
        self->state = FEDMQ_RANK_IDLE;
        return true;
    }
    uint64_t bytes = fedmq_get_uint(fields, "bytes");
    fedmq_payload_t payload;
    if (!fedmq_get_values(fields, bytes, &payload, err) || !allocate_result(self, bytes, err))
        return false;
    auto transfers = &self->connection->transfers;
    if (fedmq_is_inline(bytes)) {
        memcpy(self->result.data, payload.values, bytes);
        self->state = FEDMQ_RANK_IDLE;
    } else if (!fedmq_rank_has_result(self)) {
        uint64_t offset = self->is_downloading ? transfers->receiver.received_bytes : 0;
        fedmq_transfer_manager_download(transfers, &payload, fedmq_memory_stream_new(&self->result),
                                        offset);
        self->is_downloading = true;
    }
    return true;
}

bool fedmq_rank_on_message(fedmq_rank_t *self, fedmq_message_t *message, fedmq_error_t *err)
{
    if (strcmp(message->type, "result") == 0)
        return on_result(self, message->fields, err);
    if (strcmp(message->type, "configure") == 0)
        on_configure(self, message->fields);
    else if (strcmp(message->type, "start") == 0 && self->group)
        on_start(self);
    else if (strcmp(message->type, "noted") == 0 && self->state == FEDMQ_RANK_LEAVING)
        self->state = FEDMQ_RANK_DONE;
    return true;
}

void fedmq_rank_begin_call(fedmq_rank_t *self, const void *values, void *result,
                           size_t result_bytes)
{
    self->values =
        fedmq_buffer_borrow((void *)values, fedmq_collective_call_get_bytes(&self->call));
    self->result = fedmq_buffer_borrow(result, result_bytes);
    self->is_downloading = false;
    self->state = FEDMQ_RANK_CALLING;
    self->call_count++;
    send_pending(self);
}

bool fedmq_rank_has_result(const fedmq_rank_t *self)
{
    return self->state == FEDMQ_RANK_IDLE ||
           (self->is_downloading && fedmq_receiver_is_done(&self->connection->transfers.receiver));
}

void fedmq_rank_end_call(fedmq_rank_t *self)
{
    self->state = fedmq_rank_has_result(self) ? FEDMQ_RANK_IDLE : FEDMQ_RANK_ABANDONED;
    fedmq_transfer_manager_end_upload(&self->connection->transfers);
    fedmq_transfer_manager_end_download(&self->connection->transfers);
}

void fedmq_rank_leave(fedmq_rank_t *self, uint64_t exit_code)
{
    self->state = FEDMQ_RANK_LEAVING;
    self->exit_code = exit_code;
    send_pending(self);
}
