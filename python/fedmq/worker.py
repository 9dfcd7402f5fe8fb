"""A site's API: receive a task, train, reply."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, SupportsFloat

from . import _arguments as arguments
from ._calls import Options, call, logger, read_string
from ._client import Connection
from ._native import ffi, lib
from .collective import Rank, get_exit_code
from .errors import Error, Interrupted, Invalid, Refused, TimedOut
from .tensors import Params, ParamsLike, Tensors, create_views, get_layout

# The timeout for reporting an exception to the broker while the worker closes.
_REPORT_TIMEOUT_S = 5


class Worker(Rank):
    """A site's connection to the broker. Iteration yields its tasks until the job ends.

    `kit` defaults to $FEDMQ_KIT, and `address` to $FEDMQ_ADDRESS and then the kit's address. `job`
    is optional while the broker has only one job. Once connected, a worker reconnects indefinitely.
    """

    def __init__(
        self,
        kit: arguments.Path | None = None,
        job: str | None = None,
        *,
        address: str | None = None,
        connect_timeout: float | None = 60,
    ) -> None:
        self._open_task: Any = None
        options = Options(kit, job, address, connect_timeout)
        super().__init__(Connection(lib.fedmq_worker_new, lib.fedmq_worker_destroy, options))
        with self._connection as worker:
            self.site: str = read_string(lib.fedmq_worker_site(worker))

    def __iter__(self) -> Iterator[Task]:
        return iter(self.next_task, None)

    def next_task(self, timeout: float | None = None) -> Task | None:
        """Waits for a task; returns None once the job has finished. Raises JobFailed or TimedOut.

        A previous task without a reply is reported as skipped.
        """
        timeout_ms = 0 if timeout is None else arguments.to_milliseconds("timeout", timeout)
        with self._connection as worker:
            self._open_task = None
            if timeout_ms:
                task = self._call_with_timeout(timeout_ms / 1000, lib.fedmq_worker_next, worker)
            else:
                task = call(lib.fedmq_worker_next, worker)
            if not task:
                return None
            self._open_task = task
            return Task(self, task)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        try:
            if error is not None and not is_interrupted:
                self._report_exception(error)
            self._report_exit(get_exit_code(error))
        finally:
            self._connection.close(is_interrupted)

    def close(self) -> None:
        self._report_exit(0)
        super().close()

    def _report_exit(self, exit_code: int) -> None:
        if not self._must_report_exit_code:
            return
        self._has_ended = True
        timeout_s = _REPORT_TIMEOUT_S if exit_code else math.inf
        try:
            with self._connection as worker:
                self._call_with_timeout(timeout_s, lib.fedmq_worker_done, worker, exit_code)
        except Error as error:
            if exit_code == 0:
                logger.error("%s", error)

    def _report_exception(self, error: BaseException) -> None:
        """Only the type is sent, since an exception's message can contain private data."""
        if self._open_task is None:
            return
        with contextlib.suppress(Error), self._connection:
            task, self._open_task = self._open_task, None
            reason = arguments.to_text("reason", type(error).__name__)
            self._call_with_timeout(_REPORT_TIMEOUT_S, lib.fedmq_task_fail, task, reason)

    def _call_with_timeout(
        self, timeout_s: float, function: Callable[..., Any], *values: Any
    ) -> Any:
        deadline = self._connection.options.deadline
        expected = deadline[0] = time.monotonic() + timeout_s
        try:
            return call(function, *values)
        except Interrupted:
            if deadline[0] != expected:
                raise
            raise TimedOut(f"timed out after {timeout_s:g} s") from None
        finally:
            if deadline[0] == expected:
                deadline[0] = math.inf

    def _send_reply(self, function: Callable[..., Any], task: Any, reply: Any) -> bool:
        """Returns False if the reply was late."""
        with self._connection:
            if task is not self._open_task:
                raise Error("this task already has a reply, or the worker has taken the next task")
            self._open_task = None
            try:
                call(function, task, reply)
            except Invalid:
                self._open_task = task
                raise
            except Refused:
                if task.is_late:
                    return False
                raise
            return True


class Task:
    """One task for this site. The caller may modify and keep `params`."""

    def __init__(self, worker: Worker, pointer: Any) -> None:
        self._worker = worker
        self._pointer = pointer
        self.job: str = read_string(pointer.job)
        self.name: str = read_string(pointer.name)
        self.round: int = pointer.round
        self._config = ffi.string(pointer.config)
        self.job_id: int = pointer.job_id
        self.masked: bool = bool(pointer.is_masked)
        self.model_id: str = ffi.buffer(pointer.model_id, lib.FEDMQ_ID_BYTES)[:].hex()
        self._tensor_names = get_layout(pointer.params).name_set
        self.params: Params = create_views(lib.fedmq_params_retain(pointer.params))

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self._config))

    def __repr__(self) -> str:
        return f"<Task {self.name!r} of round {self.round}, {len(self.params)} tensors>"

    def reply(
        self,
        params: ParamsLike | None = None,
        weight: SupportsFloat = 1,
        metrics: Mapping[str, SupportsFloat] | None = None,
        *,
        diff: bool = False,
    ) -> bool:
        """Sends the result, and waits for the broker's acknowledgement.

        Returns False, and logs a warning, if the result was late. Any other rejection raises
        Refused. `params` holds NumPy arrays or torch tensors; omit it to send only metrics. With
        `diff`, its values are deltas from the task's. After a TypeError or ValueError the task is
        still open.
        """
        reply = ffi.new("fedmq_reply_t *")
        reply.weight = arguments.to_number("weight", weight)
        reply.is_diff = arguments.to_flag("diff", diff)
        if params is not None:
            tensors = Tensors("params", params, self._tensor_names)
            reply.tensors, reply.tensor_count = tensors.pointer, tensors.count
        if metrics is not None:
            pairs = [
                (
                    arguments.to_text("a name in metrics", name),
                    arguments.to_number(f"metrics[{name!r}]", value),
                )
                for name, value in arguments.to_mapping("metrics", metrics).items()
            ]
            array = ffi.new("fedmq_metric_t[]", pairs)
            reply.metrics, reply.metric_count = array, len(pairs)
        return self._worker._send_reply(lib.fedmq_task_reply, self._pointer, reply)

    def fail(self, reason: str) -> None:
        """Replies with an error. `reason` is sent to the broker verbatim."""
        self._worker._send_reply(
            lib.fedmq_task_fail, self._pointer, arguments.to_text("reason", reason)
        )
