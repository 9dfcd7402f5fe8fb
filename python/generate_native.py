"""Writes the C source of fedmq._native, which exposes every declaration of the public headers.

usage: generate_native.py OUTPUT HEADER...
"""

import re
import sys
from pathlib import Path

import cffi

CALLBACKS = """
extern "Python" {
    void on_log(fedmq_level_t, const char *, void *);
    bool is_interrupted(void *);
    bool on_run(fedmq_controller_t *, void *, fedmq_error_t *);
    void on_event(fedmq_event_t *, void *);
    void on_result(const fedmq_result_t *, void *);
    void on_done(void *);
    void on_history(const char *, void *);
}
void free(void *);
void fedmq_tunnel_client_install(void);
"""

INCLUDES = """
#include <fedmq.h>
#include "tunnel/client.h"
"""

# cffi has no preprocessor, so these are removed from the headers.
PREPROCESSOR_SYNTAX = re.compile(
    r"^#ifdef __cplusplus.*?^#endif|^#[^\n]*|\bFEDMQ_API\b", re.M | re.S
)


def main(output_path: str, *headers: str) -> None:
    ffi = cffi.FFI()
    for header in headers:
        ffi.cdef(PREPROCESSOR_SYNTAX.sub("", Path(header).read_text(encoding="utf-8")))
    ffi.cdef(CALLBACKS)
    ffi.set_source("fedmq._native", INCLUDES, compiler_verbose=False)
    ffi.emit_c_code(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
