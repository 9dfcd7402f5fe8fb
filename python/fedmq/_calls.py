"""Library calls: errors, callbacks and pointer ownership. Each call releases the GIL."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _arguments as arguments
from ._native import ffi, lib
from .errors import EXCEPTIONS_BY_CODE, Error

logger = logging.getLogger("fedmq")

_LEVELS = {
    lib.FEDMQ_LOG_INFO: logging.INFO,
    lib.FEDMQ_LOG_WARNING: logging.WARNING,
    lib.FEDMQ_LOG_ERROR: logging.ERROR,
}


class _ThreadState(threading.local):
    # An exception cannot propagate through C, so it is stored until the library call returns.
    exception: BaseException | None = None


_thread_state = _ThreadState()


def store_exception(_kind: object, error: BaseException, _traceback: object) -> None:
    """cffi's `onerror` for callbacks that run inside a call."""
    _thread_state.exception = error


def store_or_log_exception(kind: object, error: BaseException, traceback: object) -> None:
    """Likewise for callbacks on any thread. Only the main thread receives signals."""
    if threading.current_thread() is threading.main_thread():
        store_exception(kind, error, traceback)
    else:
        logger.error("a callback raised", exc_info=error)


def raise_stored_exception() -> None:
    if _thread_state.exception is not None:
        exception, _thread_state.exception = _thread_state.exception, None
        raise exception


def read_string(pointer: Any) -> str:
    # The library truncates long strings, possibly inside a character.
    return str(ffi.string(pointer), "utf-8", "replace")


def read_optional_string(pointer: Any) -> str | None:
    return read_string(pointer) if pointer else None


def write_string(array: Any, text: str) -> None:
    """Fills a fixed char array with as many whole characters as fit."""
    truncated = (
        text.encode(errors="backslashreplace")[: len(array) - 1].decode(errors="ignore").encode()
    )
    ffi.memmove(array, truncated + b"\0", len(truncated) + 1)


def call(function: Callable[..., Any], *values: Any) -> Any:
    """Calls a function that takes `err` last, and raises if it failed."""
    err = ffi.new("fedmq_error_t *")
    result = function(*values, err)
    raise_stored_exception()
    if not result and err.code:
        raise EXCEPTIONS_BY_CODE.get(err.code, Error)(read_string(err.text))
    return result


def _is_interrupted(deadline: Any) -> bool:
    # Running any Python code runs signal handlers; Ctrl-C then reaches store_exception.
    return _thread_state.exception is not None or bool(
        time.monotonic() >= ffi.cast("double *", deadline)[0]
    )


def _on_log(level: int, text: Any, _user: Any) -> None:
    logger.log(_LEVELS[level], "%s", read_string(text))


ffi.def_extern("is_interrupted", error=True, onerror=store_exception)(_is_interrupted)
ffi.def_extern("on_log", onerror=store_or_log_exception)(_on_log)
lib.fedmq_tunnel_client_install()


class Options:
    """A fedmq_options_t and the memory that it points to."""

    def __init__(self, kit: object, job: object, address: object, connect_timeout: object) -> None:
        # Blocked calls are interrupted once time.monotonic() reaches this value.
        self.deadline = ffi.new("double *", math.inf)
        timeout_ms = arguments.to_milliseconds("connect_timeout", connect_timeout)
        self._fields = {
            "kit": ffi.NULL if kit is None else arguments.to_path("kit", kit),
            "job": arguments.to_optional_text("job", job),
            "address": arguments.to_optional_text("address", address),
            "connect_timeout_ms": timeout_ms or arguments.MAX_COUNT,
            "log": lib.on_log,
            "interrupted": lib.is_interrupted,
            "user": self.deadline,
        }
        self.pointer = ffi.new("fedmq_options_t *", self._fields)


# Identifies this process, and is faster to check than os.getpid().
_process_token = object()


def _renew_process_token() -> None:
    global _process_token
    _process_token = object()


os.register_at_fork(after_in_child=_renew_process_token)


class NativeHandle:
    """A pointer that is released once, and only by the process that created it.

    A forked child inherits the library's locks in an arbitrary state, without the threads that
    would unlock them, so it must never call the library on an inherited object.
    """

    __slots__ = ("_owner", "_release", "_slot")

    def __init__(self, pointer: Any, release: Callable[[Any], None]) -> None:
        self._owner = _process_token
        self._release = release
        self._slot = ffi.new(ffi.typeof(release).args[0], pointer)

    @property
    def is_inherited(self) -> bool:
        return self._owner is not _process_token

    @property
    def pointer(self) -> Any:
        if self._owner is not _process_token:
            raise Error("this object was created before fork(), and works only in the parent")
        pointer = self._slot[0]
        if not pointer:
            raise Error("this object is closed")
        return pointer

    def release(self) -> None:
        if self._owner is _process_token:
            self._release(self._slot)

    __del__ = release

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> str:
        raise TypeError("fedmq's connections and model handles cannot be copied or pickled")
