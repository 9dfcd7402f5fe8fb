"""The options of a task, and their conversion to a fedmq_request_t."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypedDict

from . import _arguments as arguments
from ._calls import call, logger, store_or_log_exception
from ._native import ffi, lib
from .model import Run
from .outcome import Outcome, Pending, Result, read_result, take_outcome

# A name, or the value of the same key in a job file.
Rule = str | Mapping[str, Any] | None


class TaskOptions(TypedDict, total=False):
    targets: Iterable[str] | None
    compression: Literal["bf16", "fp16", "int8"] | None
    buffers: list[str] | None
    config: Mapping[str, Any] | None
    callback: Callable[[Result], object] | None
    round: int
    timeout: float | None
    site_timeout: float | None
    quorum: int
    max_weight: float
    metrics_only: bool


class BroadcastOptions(TaskOptions, total=False):
    aggregate: Rule
    optimizer: Rule
    privacy: Rule
    secure_aggregation: Mapping[str, Any] | None
    reproducible: bool
    min_responses: int
    wait_after_min: float


class RelayOptions(TaskOptions, total=False):
    order: Literal["sequential", "any"]
    assignment_timeout: float | None
    result_timeout: float | None
    dynamic_targets: bool


# The options that are passed as the JSON `rules`, and their keys in a job file.
_RULES = {
    "aggregate": "aggregator",
    "optimizer": "optimizer",
    "privacy": "privacy",
    "secure_aggregation": "secure_aggregation",
    "compression": "compression",
    "buffers": "buffers",
}
_ORDERS = {"sequential": lib.FEDMQ_ORDER_SEQUENTIAL, "any": lib.FEDMQ_ORDER_ANY}

# The options that set the field of the same name, with the suffix "_ms" for a duration.
_CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    "config": arguments.to_json_object,
    "round": arguments.to_count,
    "timeout": arguments.to_milliseconds,
    "site_timeout": arguments.to_milliseconds,
    "quorum": arguments.to_count,
    "max_weight": arguments.to_number,
    "metrics_only": arguments.to_flag,
    "reproducible": arguments.to_flag,
    "min_responses": arguments.to_count,
    "wait_after_min": arguments.to_milliseconds,
    "order": partial(arguments.to_choice, choices=_ORDERS),
    "assignment_timeout": arguments.to_milliseconds,
    "result_timeout": arguments.to_milliseconds,
    "dynamic_targets": arguments.to_flag,
}

_BLOCKING_CALLS = {
    lib.FEDMQ_BROADCAST: lib.fedmq_broadcast_model,
    lib.FEDMQ_SEND: lib.fedmq_send_model,
    lib.FEDMQ_RELAY: lib.fedmq_relay_model,
}


def _on_result(pointer: Any, user: Any) -> None:
    run, callback = ffi.from_handle(user)
    result = read_result(run, pointer)
    try:
        callback(result)
    except Exception:
        logger.exception("the callback raised on the result of %s", result.site)


def _on_done(user: Any) -> None:
    run, _ = ffi.from_handle(user)
    run.callback_handles.remove(user)


ffi.def_extern("on_result", onerror=store_or_log_exception)(_on_result)
ffi.def_extern("on_done", onerror=store_or_log_exception)(_on_done)


def _convert_options(pattern: int, options: Mapping[str, Any]) -> dict[str, Any]:
    known = (BroadcastOptions if pattern == lib.FEDMQ_BROADCAST else RelayOptions).__annotations__
    fields = {}
    for option, value in options.items():
        if option not in known:
            raise TypeError(f"unexpected argument {option!r}; this call takes {', '.join(known)}")
        if convert := _CONVERTERS.get(option):
            suffix = "_ms" if convert is arguments.to_milliseconds else ""
            fields[option + suffix] = convert(option, value)
    if options.get("aggregate") is not None:
        fields["aggregate"] = lib.FEDMQ_AGGREGATE_MEAN
    rules = {key: options[name] for name, key in _RULES.items() if options.get(name) is not None}
    if rules:
        fields["rules"] = arguments.to_json_object("the rules", rules)
    return fields


def start_task(
    run: Run, pattern: int, name: str, model: object, blocking: bool, options: Mapping[str, Any]
) -> Outcome | Pending:
    if not arguments.to_flag("blocking", blocking) and options.get("callback") is None:
        raise ValueError("blocking=False needs a callback, which gets each result")
    fields = _convert_options(pattern, options)
    fields["name"] = arguments.to_text("name", name)
    if options.get("targets") is not None:
        targets = arguments.to_texts("targets", options["targets"])
        if not targets:
            raise ValueError("targets is empty; omit it for all connected sites")
        fields.update(targets=ffi.new("char *[]", targets), target_count=len(targets))
    if options.get("callback") is not None:
        user = ffi.new_handle((run, arguments.to_function("callback", options["callback"])))
        fields.update(on_result=lib.on_result, on_done=lib.on_done, user=user)
    handle = None if model is None else run.to_model(model)

    request = lib.fedmq_request(ffi.NULL, handle._handle.pointer if handle else ffi.NULL)
    for field, value in fields.items():
        setattr(request, field, value)
    if "user" in fields:
        run.callback_handles.add(fields["user"])
    if blocking:
        return take_outcome(
            run, call(_BLOCKING_CALLS[pattern], run.pointer, ffi.addressof(request))
        )
    return Pending(run, call(lib.fedmq_start_task, run.pointer, pattern, ffi.addressof(request)))
