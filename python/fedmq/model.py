"""A controller's handle to a model that is stored in the broker."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from numpy.typing import NDArray

from . import _arguments as arguments
from ._calls import NativeHandle, call, read_optional_string
from ._native import lib
from .tensors import Params, ParamsLike, create_native_params, create_views


class _ReadOnlyParams(dict[str, NDArray[Any]]):
    """Changes to downloaded values would never reach the broker, so they are rejected."""

    def _reject(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("model.params is read-only: build a new dict, and pass that as the model")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Model:
    """An immutable model. The broker frees it with its last handle, or when the run ends."""

    def __init__(self, run: Run, pointer: Any) -> None:
        """Takes ownership of the reference in `pointer`."""
        self._run = run
        self._handle = NativeHandle(pointer, lib.fedmq_model_release)
        self.round: int = lib.fedmq_model_round(pointer)

    def __repr__(self) -> str:
        return f"<Model after round {self.round}, {self.tensor_count} tensors>"

    @property
    def tensor_count(self) -> int:
        return int(lib.fedmq_model_tensor_count(self._handle.pointer))

    @property
    def metadata(self) -> dict[str, str]:
        text = read_optional_string(lib.fedmq_model_metadata(self._handle.pointer))
        return dict(json.loads(text)) if text else {}

    @cached_property
    def params(self) -> Params:
        """The values, read-only. They are downloaded on first use, which must be during the run."""
        arrays = create_views(call(lib.fedmq_model_params, self._handle.pointer))
        for value in arrays.values():
            for array in value if isinstance(value, list) else [value]:
                array.flags.writeable = False
        return _ReadOnlyParams(arrays)

    def select(self, *patterns: str) -> Model:
        """The tensors whose names match any of the shell patterns, each of which must match."""
        texts = arguments.to_texts("patterns", patterns)
        part = call(lib.fedmq_model_select, self._handle.pointer, texts, len(texts))
        return Model(self._run, part)

    def merge(self, part: Model | ParamsLike) -> Model:
        """This model with the tensors of `part` in place of its own, and with its round."""
        if not isinstance(part, Model):
            part = self._run.upload_model("part", arguments.to_mapping("part", part))
        merged = call(lib.fedmq_model_merge, self._handle.pointer, part._handle.pointer)
        return Model(self._run, merged)

    def with_control(self) -> Model:
        """For SCAFFOLD: this model and its control variates, as tensors named control/NAME."""
        return Model(self._run, call(lib.fedmq_model_with_control, self._handle.pointer))

    def without_control(self) -> Model:
        """The inverse of with_control. The variates stay attached, also in a checkpoint."""
        return Model(self._run, call(lib.fedmq_model_without_control, self._handle.pointer))

    def apply(
        self,
        changes: Iterable[tuple[Model, Model, float]],
        optimizer: str | Mapping[str, Any] | None = None,
        buffers: list[str] | None = None,
    ) -> Model:
        """The next round's model: this model plus scale * (after - before) for each (before, after,
        scale) in `changes`. An `optimizer` computes the step from that sum.
        """
        retained = [
            (self._run.to_model(a), self._run.to_model(b), scale) for a, b, scale in changes
        ]
        items = [
            (before._handle.pointer, after._handle.pointer, arguments.to_number("scale", scale))
            for before, after, scale in retained
        ]
        rules = arguments.to_json_object("the rules", {"optimizer": optimizer, "buffers": buffers})
        result = call(lib.fedmq_model_apply, self._handle.pointer, items, len(items), rules)
        return Model(self._run, result)


class Run:
    """One call of a controller's run(): handles belong to it, and do not work in the next."""

    def __init__(self, pointer: Any) -> None:
        self._handle = NativeHandle(
            lib.fedmq_controller_retain(pointer), lib.fedmq_controller_release
        )
        # The cffi handles that the library holds as `user`, from a task's start to its on_done.
        self.callback_handles: set[Any] = set()
        # Of the latest model from the broker, from which an uploaded dict is assumed to derive.
        self.latest_round = 0
        self._metadata: dict[str, str] = {}

    @property
    def pointer(self) -> Any:
        return self._handle.pointer

    def retain_model(self, pointer: Any) -> Model | None:
        return Model(self, lib.fedmq_model_retain(pointer)) if pointer else None

    def record_model(self, model: Model | None) -> None:
        if model is not None and model.round >= self.latest_round:
            self.latest_round, self._metadata = model.round, model.metadata

    def upload_model(
        self, name: str, source: object, round: int | None = None, metadata: object = None
    ) -> Model:
        rounds = self.latest_round if round is None else arguments.to_count("round", round)
        if metadata is None and isinstance(source, Mapping):
            metadata = self._metadata or None
        metadata_json = arguments.to_metadata("metadata", metadata)
        copy = create_native_params(name, source)
        return Model(
            self, call(lib.fedmq_put_model, self.pointer, copy.pointer, rounds, metadata_json)
        )

    def to_model(self, model: object) -> Model:
        if isinstance(model, Model):
            return model
        if not isinstance(model, Mapping):
            raise arguments.make_type_error("model", "a Model or a dict", model)
        return self.upload_model("model", model)
