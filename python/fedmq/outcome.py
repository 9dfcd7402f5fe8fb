"""Results, outcomes and events."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import _arguments as arguments
from ._calls import NativeHandle, call, logger, read_optional_string, read_string
from ._native import ffi, lib
from .model import Model, Run


@dataclass(frozen=True)
class Result:
    """One site's result."""

    site: str
    round: int
    weight: float
    metrics: dict[str, float]
    error: str | None  # why the result was excluded
    late: bool
    model: Model | None  # None if the result had no tensors or was aggregated
    diff: bool  # only in the event "before_accept", which sees the values as they were sent


@dataclass(frozen=True)
class Outcome:
    """How a task ended."""

    status: str  # "ok", "timeout", "error", "cancelled", "aborted" or "site_lost"
    error: str | None  # why there is no mean, or why the task failed
    model: Model | None  # the mean, a relay's last model, or a send's result
    metrics: dict[str, float]
    results: list[Result]
    missing: list[str]  # the targets that did not respond, or were skipped


@dataclass
class Event:
    """A handler's argument. Fields that do not apply to `kind` are None."""

    kind: str
    task_name: str | None
    model: Model | None
    result: Result | None
    refusal: str | None = field(default=None, init=False)

    def refuse(self, reason: str) -> None:
        """In "before_accept": rejects the result, and sends `reason` to its site."""
        if self.kind != "before_accept":
            raise ValueError(f"only the event 'before_accept' can refuse, not {self.kind!r}")
        if not isinstance(reason, str) or not reason:
            raise ValueError("reason must be a str that is not empty")
        self.refusal = reason


def _read_metrics(owner: Any) -> dict[str, float]:
    metrics = (owner.metrics[i] for i in range(owner.metric_count))
    return {read_string(metric.name): metric.value for metric in metrics}


def read_result(run: Run, result: Any) -> Result:
    return Result(
        read_string(result.site),
        result.round,
        result.weight,
        _read_metrics(result),
        read_optional_string(result.error),
        result.late,
        run.retain_model(result.model),
        result.is_diff,
    )


def take_outcome(run: Run, pointer: Any) -> Outcome:
    with NativeHandle(pointer, lib.fedmq_outcome_destroy):
        outcome = Outcome(
            read_string(lib.fedmq_status_name(pointer.status)),
            read_optional_string(pointer.error),
            run.retain_model(pointer.model),
            _read_metrics(pointer),
            [read_result(run, pointer.results[i]) for i in range(pointer.result_count)],
            [read_string(pointer.missing[i]) for i in range(pointer.missing_count)],
        )
    for result in outcome.results:
        if result.error:
            logger.warning("round %d: left out %s: %s", result.round, result.site, result.error)
    run.record_model(outcome.model or next((r.model for r in outcome.results if r.model), None))
    return outcome


class Pending:
    """A started task. The task continues if this object is dropped."""

    def __init__(self, run: Run, pointer: Any) -> None:
        self._run = run
        self._handle = NativeHandle(pointer, lib.fedmq_pending_destroy)
        self._outcome: Outcome | None = None

    @property
    def done(self) -> bool:
        return bool(lib.fedmq_pending_is_done(self._handle.pointer))

    def cancel(self) -> None:
        """Ends the task as "cancelled", unless it has ended."""
        lib.fedmq_pending_cancel(self._handle.pointer)

    def wait(self) -> Outcome:
        """Blocks until the task and its callbacks have ended."""
        if self._outcome is None:
            pointer = call(lib.fedmq_pending_wait, self._handle.pointer)
            self._outcome = take_outcome(self._run, pointer)
        return self._outcome


def wait_any(tasks: Iterable[Pending], timeout: float | None = None) -> Pending:
    """Blocks until one of `tasks` has ended, and returns it. Raises TimedOut."""
    tasks = list(tasks)
    index = ffi.new("size_t *")
    pointers = [task._handle.pointer for task in tasks]
    timeout_ms = arguments.to_milliseconds("timeout", timeout)
    call(lib.fedmq_pending_wait_any, pointers, len(tasks), timeout_ms, index)
    return tasks[int(index[0])]
