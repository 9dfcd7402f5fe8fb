"""Runs an unmodified Flower NumPyClient as a fedmq site. Flower itself is not imported.

Flower identifies arrays by position and fedmq by name, so the names are "0", "1", "2" and so on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from . import _arguments as arguments
from ._calls import logger
from .errors import Invalid, Refused
from .tensors import Params
from .worker import Task, Worker

__all__ = ["initial_model", "start_client", "to_arrays", "to_params"]

_METHOD_NAMES = {"train": "fit", "evaluate": "evaluate", "get_parameters": "get_parameters"}

_Result = tuple[Params | None, float, dict[str, Any]]  # the arguments of Task.reply


def to_params(arrays: Sequence[NDArray[Any]]) -> Params:
    """Names Flower's arrays by their positions."""
    return {str(position): array for position, array in enumerate(arrays)}


def to_arrays(params: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """The inverse of to_params. Raises Invalid for other names, whose order is unknown."""
    positions = [str(position) for position in range(len(params))]
    if invalid := params.keys() - positions:
        raise Invalid(
            f"the order of the model's tensors is unknown: {min(invalid)!r} is not a position. "
            "Start the job from fedmq.save(fedmq.flower.initial_model(client), PATH)"
        )
    return [params[position] for position in positions]


def initial_model(client: Any, config: Mapping[str, Any] | None = None) -> Params:
    """The client's get_parameters, as a model to save, submit or load in a controller."""
    params = to_params(_unwrap_client(client).get_parameters(dict(config or {})))
    if not params:
        raise Invalid(
            "client.get_parameters returned no arrays, so there is no model to start from"
        )
    return params


def start_client(
    client: Any, kit: arguments.Path | None = None, job: str | None = None, **options: Any
) -> None:
    """Runs tasks with `client` until the job ends. The other arguments are passed to Worker."""
    client = _unwrap_client(client)
    with Worker(kit, job, **options) as worker:
        for task in worker:
            try:
                _run_task(client, task)
            except Refused as error:
                logger.warning("round %d: %s", task.round, error)


def _find_base_class(client: Any) -> type | None:
    """Flower's NumPyClient. A user's subclass may have the same name."""
    bases = reversed(type(client).__mro__)
    return next((base for base in bases if base.__name__ == "NumPyClient"), None)


def _unwrap_client(client: Any) -> Any:
    """Also accepts the result of NumPyClient.to_client()."""
    client = getattr(client, "numpy_client", client)
    if _find_base_class(client) is None:
        raise arguments.make_type_error("client", "an instance of Flower's NumPyClient", client)
    return client


def _has_method(client: Any, name: str) -> bool:
    """The base class's methods do not count: its evaluate returns a loss of 0."""
    method = getattr(client, name, None)
    return getattr(method, "__func__", method) is not getattr(_find_base_class(client), name, None)


def _fail_task(task: Task, reason: str) -> None:
    logger.error("round %d: %s", task.round, reason)
    task.fail(reason)


def _run_task(client: Any, task: Task) -> None:
    method_name = _METHOD_NAMES.get(task.name)
    if method_name is None:
        _fail_task(task, f"a Flower client has no task {task.name!r}")
        return
    if not _has_method(client, method_name):
        _fail_task(task, f"the Flower client does not implement {method_name}")
        return
    try:
        arrays = [] if task.name == "get_parameters" else to_arrays(task.params)
    except Invalid as error:
        task.fail(str(error))
        raise
    try:
        result = _call_client(client, task, arrays)
    except Exception as error:
        _report_exception(task, error)
        return
    try:
        task.reply(*result)
    except (TypeError, ValueError) as error:
        _report_exception(task, error)


def _call_client(client: Any, task: Task, arrays: list[NDArray[Any]]) -> _Result:
    config = {"server_round": task.round, **task.config}
    if task.name == "get_parameters":
        return initial_model(client, config), 1, {}
    arrays = arrays or to_arrays(initial_model(client, config))
    if task.name == "train":
        trained, example_count, metrics = client.fit(arrays, config)
        return to_params(trained), example_count, _select_numeric_metrics(metrics)
    loss, example_count, metrics = client.evaluate(arrays, config)
    return None, example_count, {**_select_numeric_metrics(metrics), "loss": loss}


def _report_exception(task: Task, error: Exception) -> None:
    """Only the type is sent, since an exception's message can contain private data."""
    logger.error("round %d: the task %s failed", task.round, task.name, exc_info=error)
    task.fail(type(error).__name__)


def _select_numeric_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Flower allows str and bytes too, which cannot be averaged."""
    return {name: value for name, value in metrics.items() if not isinstance(value, str | bytes)}
