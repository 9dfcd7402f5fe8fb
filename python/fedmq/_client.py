"""The base of workers and admins: a connection for one thread at a time, and its shutdown."""

from __future__ import annotations

import atexit
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._calls import NativeHandle, Options, call, raise_stored_exception
from .errors import Error

if TYPE_CHECKING:
    from typing_extensions import Self


class Connection:
    """`with connection as pointer` keeps other threads from using or freeing the pointer."""

    def __init__(
        self, new: Callable[..., Any], destroy: Callable[[Any], None], options: Options
    ) -> None:
        self.options = options
        self._lock = threading.RLock()
        self._is_in_use = False
        self.handle = NativeHandle(call(new, options.pointer), destroy)

    @property
    def is_available(self) -> bool:
        return not self._is_in_use and not self.handle.is_inherited

    def __enter__(self) -> Any:
        self.handle.pointer  # noqa: B018 - raises in a forked child, where the lock may be held
        self._lock.acquire()
        try:
            if self._is_in_use:
                raise Error("this object cannot be used from inside one of its own calls")
            pointer = self.handle.pointer
        except BaseException:
            self._lock.release()
            raise
        self._is_in_use = True
        return pointer

    def __exit__(self, *_: object) -> None:
        self._is_in_use = False
        self._lock.release()

    def close(self, is_interrupted: bool = False) -> None:
        """With `is_interrupted`, a worker stays in its job and is expected to reconnect."""
        if self.handle.is_inherited:
            return
        self.options.deadline[0] = 0
        with self._lock:
            # The connection is still in use if this is a signal handler inside a blocked call.
            if not self._is_in_use:
                self.options.deadline[0] = 0 if is_interrupted else math.inf
                self.handle.release()
                raise_stored_exception()


class Client:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        _clients.add(self)

    def close(self) -> None:
        """Disconnects. A call that is blocked in another thread raises Interrupted."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close()

    def __del__(self) -> None:
        # Close before the options are freed, since the library reads them while closing.
        if hasattr(self, "_connection"):
            self.close()


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """The library's threads call into Python, so they must exit before the interpreter."""
    uncaught = getattr(sys, "last_value", None)
    for client in list(_clients):
        client.__exit__(None, uncaught, None)
