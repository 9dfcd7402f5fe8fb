/* Parses a fuzzer's input as a sequence of frames. Each line is a one-character prefix, which
 * selects the sender or the channel, and then the frame:
 *
 *   {"type": "pull", "key": "#32"}     a message; "#N" is a binary of N zeros, "#N B" of N bytes B
 *   [stream, serial, offset, bytes]    a chunk of zeros, sealed under a key of zeros
 *   anything else                      the raw bytes
 */
#pragma once

#include "common/transfer/chunk.h"
#include "common/wire/socket.h"

#define SCRIPT_CIPHER "xchacha20poly1305"

typedef struct {
    const uint8_t *cursor, *end;
} script_t;

/* Makes every random byte zero, so that a script can predict keys, run IDs and model IDs. */
void script_fix_randomness(void);

/* Replaces the contents of the initialised `frame`. Returns false at the end of the input. */
bool script_read_frame(script_t *self, char *prefix, zmq_msg_t *frame);
