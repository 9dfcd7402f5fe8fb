"""FLARE's functions, implemented with one worker per process."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import _arguments as arguments
from .._calls import logger
from .._entries import is_local
from ..errors import Refused, TimedOut
from ..tensors import to_torch
from ..worker import Task, Worker
from .types import AnalyticsDataType, FLModel, MetaKey, ParamsType


@dataclass
class _Session:
    worker: Worker | None  # None at ranks other than 0
    is_closed: bool
    task: Task | None = None  # the latest task, which is open while `received` is set
    received: FLModel | None = None
    logged: dict[str, float] = field(default_factory=dict)
    local_entries: dict[str, Any] = field(default_factory=dict)  # of the latest params sent


_session: _Session | None = None


def _get_session() -> _Session:
    if _session is None:
        raise RuntimeError("call init() before the rest of the Client API")
    return _session


def init(
    rank: str | int | None = None,
    config_file: arguments.Path | None = None,
    *,
    job: str | None = None,
    **options: Any,
) -> None:
    """Connects. `config_file` is the site's kit, by default $FEDMQ_KIT; the rest is Worker's.

    In distributed training only rank 0 ($RANK by default) connects, and the others get no task.
    """
    global _session
    if _session is None or _session.is_closed:
        is_rank_zero = str(os.environ.get("RANK", 0) if rank is None else rank) == "0"
        worker = Worker(config_file, job, **options) if is_rank_zero else None
        _session = _Session(worker, is_closed=not is_rank_zero)


def shutdown() -> None:
    session = _get_session()
    session.is_closed, session.received = True, None
    if session.worker is not None:
        session.worker.close()


def is_running() -> bool:
    """Waits for a task. False once the job has finished; JobFailed if it has failed."""
    return receive() is not None


def receive(timeout: float | None = None) -> FLModel | None:
    """The model of the open task, or of the next. None after `timeout` or the job's end."""
    session = _get_session()
    if session.received is None and session.worker is not None and not session.is_closed:
        try:
            # To FLARE a timeout of 0 means "do not wait".
            task = session.worker.next_task(1e-3 if timeout == 0 else timeout)
        except TimedOut:
            return None
        if task is None:
            shutdown()
        else:
            session.task, session.received = task, _to_fl_model(task, session.local_entries)
    return session.received


def _to_fl_model(task: Task, local_entries: dict[str, Any]) -> FLModel:
    is_keras = any(isinstance(value, list) for value in task.params.values())
    requested_format = task.config.get("params_exchange_format")
    is_torch = arguments.to_choice(
        "params_exchange_format in the job's config",
        requested_format,
        {"pytorch": True, "numpy": False, None: "torch" in sys.modules and not is_keras},
    )
    params = to_torch(task.params) if is_torch else task.params
    return FLModel(
        params={**local_entries, **params} if params else params,
        current_round=task.round - 1,
        total_rounds=task.config.get("total_rounds"),
        meta={**task.config, **system_info()},
    )


def send(model: FLModel, clear_cache: bool = True) -> None:
    """Replies to the open task. The weight is meta["NUM_STEPS_CURRENT_ROUND"], or else 1."""
    session = _get_session()
    if not isinstance(model, FLModel):
        raise arguments.make_type_error("model", "an FLModel", model)
    if session.is_closed:
        return
    if session.task is None or session.received is None:
        raise RuntimeError("call receive() before send()")
    if model.params is None and model.metrics is None:
        raise RuntimeError("model has neither params nor metrics")
    if model.optimizer_params is not None:
        raise ValueError("model.optimizer_params cannot be sent: put those tensors in params")
    params = model.params
    if params is not None:
        local = session.local_entries = _find_local_entries(params, session.task)
        params = {name: value for name, value in params.items() if name not in local}
    try:
        session.task.reply(
            params,
            _get_weight(model),
            {**session.logged, **_select_scalars(model.metrics or {})},
            diff=model.params_type == ParamsType.DIFF,
        )
    except Refused as error:
        logger.warning("round %d: %s", session.task.round, error)
    clear()


def _find_local_entries(params: object, task: Task) -> dict[str, Any]:
    """As in FLARE, a plain number beside torch tensors is local too, unless the task has it."""
    entries = arguments.to_mapping("model.params", params)
    torch = sys.modules.get("torch")
    has_torch_tensors = torch is not None and any(map(torch.is_tensor, entries.values()))
    local_entries = {
        name: value
        for name, value in entries.items()
        if name not in task.params
        and (is_local(name, value) or (has_torch_tensors and isinstance(value, int | float)))
    }
    return local_entries if len(local_entries) < len(entries) else {}


def _get_weight(model: FLModel) -> float:
    """FLARE 2.9's rule: the step count if it is a positive, finite number, and otherwise 1."""
    try:
        weight = float(model.meta.get(MetaKey.NUM_STEPS_CURRENT_ROUND, 1))
    except (TypeError, ValueError, OverflowError):
        return 1
    return weight if 0 < weight < math.inf else 1


def clear() -> None:
    """Discards the open task, so that receive() returns the next task."""
    session = _get_session()
    session.received = None
    session.logged.clear()


def log(key: str, value: Any, data_type: AnalyticsDataType, **_: Any) -> bool:
    """Adds numbers to the metrics of the next send(), the latest of each. The rest is dropped."""
    kinds = AnalyticsDataType
    if data_type in (kinds.SCALAR, kinds.METRIC):
        _get_session().logged.update(_select_scalars({key: value}))
    elif data_type in (kinds.SCALARS, kinds.METRICS):
        _get_session().logged.update(_select_scalars(value, f"{key}/" if key else ""))
    else:
        return False
    return True


def _select_scalars(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """FLARE's metrics may be anything, but only numbers can be averaged."""
    scalars = {}
    for name, value in values.items():
        try:
            scalars[f"{prefix}{name}"] = arguments.to_number(f"the metric {name!r}", value)
        except (TypeError, ValueError) as error:
            logger.warning("%s: it is not sent", error)
    return scalars


def _get_worker() -> Worker:
    worker = _get_session().worker
    if worker is None:
        raise RuntimeError("only rank 0 is connected")
    return worker


def _get_task() -> Task:
    task = _get_session().task
    if task is None:
        raise RuntimeError("there is no task yet: call receive() first, at rank 0")
    return task


def get_site_name() -> str:
    return _get_worker().site


def get_job_id() -> str | None:
    """None until the first task, which names the job."""
    task = _get_session().task
    return task.job if task else None


def system_info() -> dict[str, Any]:
    if _get_session().worker is None:
        return {}
    return {MetaKey.SITE_NAME: get_site_name(), MetaKey.JOB_ID: get_job_id()}


def get_config() -> dict[str, Any]:
    """The config of the latest task."""
    task = _get_session().task
    return task.config if task else {}


def get_task_name() -> str:
    return _get_task().name


def is_train() -> bool:
    return get_task_name() == "train"


def is_evaluate() -> bool:
    return get_task_name() in ("evaluate", "validate")


def is_submit_model() -> bool:
    return get_task_name() == "submit_model"
