"""Custom control flow: which sites get which tasks, and when."""

from __future__ import annotations

import abc
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any

from . import _arguments as arguments
from ._calls import (
    NativeHandle,
    Options,
    call,
    logger,
    read_optional_string,
    read_string,
    store_exception,
    store_or_log_exception,
    write_string,
)
from ._native import ffi, lib
from ._tasks import ModelLike, TaskCalls
from .errors import Error, Interrupted, Restarted
from .model import Model, Run
from .outcome import Event, Result, read_result
from .tensors import ParamsLike, create_native_params

_EVENT_KINDS: dict[str, int] = {
    name.removeprefix("FEDMQ_EVENT_").lower(): kind
    for name, kind in ffi.typeof("fedmq_event_kind_t").relements.items()
}
_EVENT_NAMES = {kind: name for name, kind in _EVENT_KINDS.items()}


class ModelController(TaskCalls, abc.ABC):
    """Subclass it, implement run(), and call start(). The job is created, or resumed if it exists.

    `ignore_result_error` excludes a site that fails, instead of failing the job.
    `allow_empty_model` lets the first results define the tensors when there is no initial model.
    Either may also be set on the class.
    """

    ignore_result_error = False
    allow_empty_model = False

    def __init__(
        self,
        kit: arguments.Path | None = None,
        job: str | None = None,
        *,
        address: str | None = None,
        connect_timeout: float | None = 60,
        ignore_result_error: bool | None = None,
        allow_empty_model: bool | None = None,
    ) -> None:
        arguments.to_text("job", job)
        self.job = job
        if ignore_result_error is not None:
            self.ignore_result_error = arguments.to_flag("ignore_result_error", ignore_result_error)
        if allow_empty_model is not None:
            self.allow_empty_model = arguments.to_flag("allow_empty_model", allow_empty_model)
        self.__options = Options(kit, job, address, connect_timeout)
        self.__subscribers: dict[int, list[Callable[[Event], object]]] = {}
        self.__failure: BaseException | None = None
        self.__run_lock = threading.Lock()
        self.__last_sample = -1, 0  # the seed and the round
        self.__has_warned_of_seed = False

    @abc.abstractmethod
    def run(self) -> None:
        """The control flow. It runs again after a lost connection, so start with load_model."""

    def on_late_result(self, result: Result) -> None:
        """Called with each result of a finished or unknown task, on the callback thread."""

    def start(self) -> None:
        """Runs the job to its end. Raises what run() raised, or JobFailed."""
        events = set(self.__subscribers)
        # A subscription starts a thread, so subscribe only if on_late_result is overridden.
        if getattr(self.on_late_result, "__func__", None) is not ModelController.on_late_result:
            events.add(lib.FEDMQ_EVENT_LATE_RESULT)
        flow = {
            "run": lib.on_run,
            "on_event": lib.on_event,
            "events": sum(1 << kind for kind in events),
            "user": ffi.new_handle(self),
            "ignore_result_error": bool(self.ignore_result_error),
            "allow_empty_model": bool(self.allow_empty_model),
        }
        try:
            call(lib.fedmq_controller_run, self.__options.pointer, ffi.new("fedmq_flow_t *", flow))
        except Error:
            if self.__failure is None:
                raise
        finally:
            failure, self.__failure, self._latest_run = self.__failure, None, None
        if failure is not None:
            raise failure

    def subscribe(self, event: str, handler: Callable[[Event], object]) -> None:
        """Registers `handler` for each event of kind `event`."""
        kind = arguments.to_choice("event", event, _EVENT_KINDS)
        arguments.to_function("handler", handler)
        if self._latest_run is not None:
            raise Error("subscribe before start(), since run() may be called more than once")
        self.__subscribers.setdefault(kind, []).append(handler)

    def panic(self, reason: str) -> None:
        """Fails the job, sending `reason` to its sites. Blocked and later calls raise JobFailed."""
        lib.fedmq_controller_panic(self._run.pointer, arguments.to_text("reason", reason))

    def wait_for_sites(self, count: int, timeout: float | None = None) -> list[str]:
        """Waits for at least `count` connected sites and returns their names. Raises TimedOut."""
        values = arguments.to_count("count", count), arguments.to_milliseconds("timeout", timeout)
        return _read_sites(call(lib.fedmq_wait_for_sites, self._run.pointer, *values))

    def sample_sites(
        self, count: int | None = None, seed: int | None = None, *, round: int | None = None
    ) -> list[str]:
        """Up to `count` sites, or all: sample_sites(10, seed=0, round=model.round + 1).

        The sample depends only on `seed`, `round` and the available sites. A `seed` without a
        `round` therefore selects the same sites in every round.
        """
        count = 0 if count is None else arguments.to_count("count", count)
        seed = random.getrandbits(64) if seed is None else arguments.to_count("seed", seed)
        pointer = self._run.pointer
        if round is not None:
            round = arguments.to_count("round", round)
            return _read_sites(call(lib.fedmq_sample_sites_for_round, pointer, count, seed, round))
        if count:
            self.__warn_of_repeated_seed(seed)
        return _read_sites(call(lib.fedmq_sample_sites, pointer, count, seed))

    def __warn_of_repeated_seed(self, seed: int) -> None:
        (last_seed, last_round), round = self.__last_sample, self._run.latest_round
        self.__last_sample = seed, round
        if seed == last_seed and round > last_round and not self.__has_warned_of_seed:
            self.__has_warned_of_seed = True
            logger.warning(
                "sample_sites(seed=%d) selects the same sites in every round; "
                "pass round=model.round + 1 too",
                seed,
            )

    def load_model(self, initial: ParamsLike | arguments.Path | None = None) -> Model:
        """The job's saved model; else `initial`, a dict or a file, which is saved as round 0."""
        run = self._run
        if isinstance(initial, Mapping):
            copy = create_native_params("initial", initial)
            model = Model(run, call(lib.fedmq_load_model_or, run.pointer, copy.pointer))
        else:
            path = ffi.NULL if initial is None else arguments.to_path("initial", initial)
            model = Model(run, call(lib.fedmq_load_model, run.pointer, path))
        run.record_model(model)
        return model

    def load_named_model(self, name: str) -> Model:
        """Loads the model that was saved under `name`. Raises NotFound."""
        text = arguments.to_text("name", name)
        return Model(self._run, call(lib.fedmq_load_named_model, self._run.pointer, text))

    def put_model(
        self,
        params: ParamsLike | arguments.Path,
        *,
        round: int | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Model:
        """Uploads a dict or a file as a model that has completed `round` rounds.

        `round` defaults to the round of the latest model that was loaded or returned by a task.
        """
        return self._run.upload_model("params", params, round, metadata)

    def save_model(
        self,
        model: ModelLike,
        name: str | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
        background: bool = False,
    ) -> None:
        """Saves `model` atomically, with its round, and with `metadata` added to its own.

        Returns once the file is durable, or immediately with `background`. A model with a `name` is
        stored separately from the model that load_model returns.
        """
        is_background = arguments.to_flag("background", background)
        fields = {
            "mode": lib.FEDMQ_SAVE_BACKGROUND if is_background else lib.FEDMQ_SAVE_NOW,
            "name": arguments.to_optional_text("name", name),
            "metadata": arguments.to_metadata("metadata", metadata),
        }
        handle = self._run.to_model(model)
        save = ffi.new("fedmq_save_t *", fields)
        call(lib.fedmq_save_model, self._run.pointer, handle._handle.pointer, save)

    def __enter_run(self, pointer: Any) -> Run:
        """Events can arrive before run() is called, and on another thread."""
        with self.__run_lock:
            if self._latest_run is None or self._latest_run.pointer != pointer:
                self._latest_run = Run(pointer)
            return self._latest_run

    def __dispatch_late_result(self, event: Event) -> None:
        if event.kind == "late_result" and event.result:
            self.on_late_result(event.result)

    def _on_run(self, pointer: Any, err: Any) -> bool:
        self.__enter_run(pointer)
        try:
            self.run()
        except BaseException as error:
            if isinstance(error, Restarted):
                err.code = lib.FEDMQ_RESTARTED
            else:
                self.__failure = error
                is_paused = isinstance(error, KeyboardInterrupt | Interrupted)
                err.code = lib.FEDMQ_INTERRUPTED if is_paused else lib.FEDMQ_JOB_FAILED
            write_string(err.text, f"{type(error).__name__}: {error}")
            if err.code == lib.FEDMQ_JOB_FAILED:
                # Sites get only the type, since the text can hold another site's values.
                cause = arguments.to_text("cause", f"its controller raised {type(error).__name__}")
                lib.fedmq_controller_fail(pointer, cause, err.text)
            return False
        return True

    def _on_event(self, pointer: Any) -> None:
        run = self.__enter_run(pointer.controller)
        event = Event(
            _EVENT_NAMES[pointer.kind],
            read_optional_string(pointer.task_name),
            run.retain_model(pointer.model),
            read_result(run, pointer.result) if pointer.result else None,
        )
        for handler in (self.__dispatch_late_result, *self.__subscribers.get(pointer.kind, ())):
            try:
                handler(event)
            except Exception as error:
                logger.exception("a handler of the event %r raised", event.kind)
                # A handler that raised has not accepted the result.
                event.refusal = f"the controller's check raised {type(error).__name__}"
        if event.refusal is not None:
            write_string(pointer.refusal, event.refusal)


def _read_sites(pointer: Any) -> list[str]:
    with NativeHandle(pointer, lib.fedmq_sites_destroy):
        return [read_string(pointer.names[i]) for i in range(pointer.count)]


def _on_run(pointer: Any, user: Any, err: Any) -> bool:
    return bool(ffi.from_handle(user)._on_run(pointer, err))


def _on_event(pointer: Any, user: Any) -> None:
    ffi.from_handle(user)._on_event(pointer)


ffi.def_extern("on_run", onerror=store_exception)(_on_run)
ffi.def_extern("on_event", onerror=store_or_log_exception)(_on_event)
