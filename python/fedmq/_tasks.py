"""The three task patterns, with overloads for type checkers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from ._native import lib
from .errors import Error
from .model import Model, Run
from .outcome import Outcome, Pending
from .request import BroadcastOptions, RelayOptions, start_task
from .tensors import ParamsLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

ModelLike = Model | ParamsLike


class TaskCalls:
    """Each method blocks and returns an Outcome, or with `blocking=False` returns a Pending."""

    _latest_run: Run | None = None

    @property
    def _run(self) -> Run:
        run = self._latest_run
        if run is None:
            raise Error("this works only during start(), from run() or a callback")
        return run

    @overload
    def broadcast_model(
        self,
        name: str = ...,
        model: ModelLike | None = ...,
        *,
        blocking: Literal[True] = ...,
        **options: Unpack[BroadcastOptions],
    ) -> Outcome: ...

    @overload
    def broadcast_model(
        self,
        name: str = ...,
        model: ModelLike | None = ...,
        *,
        blocking: Literal[False],
        **options: Unpack[BroadcastOptions],
    ) -> Pending: ...

    def broadcast_model(
        self,
        name: str = "train",
        model: ModelLike | None = None,
        *,
        blocking: bool = True,
        **options: Unpack[BroadcastOptions],
    ) -> Outcome | Pending:
        """Sends the task to all targets concurrently."""
        return start_task(self._run, lib.FEDMQ_BROADCAST, name, model, blocking, options)

    @overload
    def send_model(
        self,
        name: str = ...,
        model: ModelLike | None = ...,
        *,
        blocking: Literal[True] = ...,
        **options: Unpack[RelayOptions],
    ) -> Outcome: ...

    @overload
    def send_model(
        self,
        name: str = ...,
        model: ModelLike | None = ...,
        *,
        blocking: Literal[False],
        **options: Unpack[RelayOptions],
    ) -> Pending: ...

    def send_model(
        self,
        name: str = "train",
        model: ModelLike | None = None,
        *,
        blocking: bool = True,
        **options: Unpack[RelayOptions],
    ) -> Outcome | Pending:
        """Sends the task to one of the targets."""
        return start_task(self._run, lib.FEDMQ_SEND, name, model, blocking, options)

    @overload
    def relay_model(
        self,
        name: str = ...,
        model: ModelLike | None = ...,
        *,
        blocking: Literal[True] = ...,
        **options: Unpack[RelayOptions],
    ) -> Outcome: ...

    @overload
    def relay_model(
        self,
        name: str = ...,
        model: ModelLike | None = ...,
        *,
        blocking: Literal[False],
        **options: Unpack[RelayOptions],
    ) -> Pending: ...

    def relay_model(
        self,
        name: str = "train",
        model: ModelLike | None = None,
        *,
        blocking: bool = True,
        **options: Unpack[RelayOptions],
    ) -> Outcome | Pending:
        """Sends the task to each target in sequence, with the previous target's result."""
        return start_task(self._run, lib.FEDMQ_RELAY, name, model, blocking, options)
