"""A worker's operations in a `collective` job."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arguments as arguments
from ._calls import call, read_string
from ._client import Client
from ._native import ffi, lib
from .errors import JobFailed
from .tensors import get_dtype_code, to_contiguous_array

_OPERATIONS = {
    "all_reduce": lib.FEDMQ_ALL_REDUCE,
    "all_gather": lib.FEDMQ_ALL_GATHER,
    "all_gather_v": lib.FEDMQ_ALL_GATHER_V,
    "broadcast": lib.FEDMQ_BROADCAST_VALUES,
}
_REDUCTIONS = {
    "sum": lib.FEDMQ_REDUCE_SUM,
    "min": lib.FEDMQ_REDUCE_MIN,
    "max": lib.FEDMQ_REDUCE_MAX,
    "and": lib.FEDMQ_REDUCE_AND,
    "or": lib.FEDMQ_REDUCE_OR,
    "xor": lib.FEDMQ_REDUCE_XOR,
}
_MIN_POOLED_BYTES = 1 << 20
_COLLECTIVE_TYPE = ffi.typeof("fedmq_collective_t *")


@dataclasses.dataclass(frozen=True)
class Operation:
    """A hook's argument. `array` is the input before the operation, and the result after it."""

    name: str
    sequence: int
    array: NDArray[Any]
    op: str | None
    root: int | None


Hook = Callable[[Operation], Any]


class Rank(Client):
    """Every rank makes the same calls in the same order. Each call takes a NumPy array or a torch
    tensor, which it does not modify, and returns a new NumPy array or raises JobFailed at every
    rank.

    An array that a hook returns replaces `Operation.array`.
    """

    before_operation: Hook | None = None
    after_operation: Hook | None = None

    _rank_info: tuple[int, int, str] | None = None
    _sequence = 0
    _has_ended = False

    def _get_rank_info(self) -> tuple[int, int, str]:
        if self._rank_info is None:
            with self._connection as worker:
                info = call(lib.fedmq_worker_place, worker)
                self._rank_info = info.rank, info.world_size, read_string(info.config)
        return self._rank_info

    @property
    def rank(self) -> int:
        """The index by site name, from 0. Like world_size and config, waits for all sites."""
        return self._get_rank_info()[0]

    @property
    def world_size(self) -> int:
        return self._get_rank_info()[1]

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self._get_rank_info()[2]))

    def all_reduce(self, array: Any, op: str = "sum") -> NDArray[Any]:
        """Combines the ranks' arrays in rank order, by sum, min, max, and, or, or xor."""
        return self._run_operation("all_reduce", array, op=op)

    def all_gather(self, array: Any) -> NDArray[Any]:
        """Concatenates the ranks' arrays, which have the same shape, along the first axis."""
        return self._run_operation("all_gather", array)

    def all_gather_v(self, array: Any) -> NDArray[Any]:
        """As all_gather, but the length of the first axis may differ between ranks."""
        return self._run_operation("all_gather_v", array)

    def broadcast(self, array: Any, root: int = 0) -> NDArray[Any]:
        """Returns the array of `root`. Other ranks pass an array of the same type and shape."""
        return self._run_operation("broadcast", array, root=arguments.to_count("root", root))

    def _run_operation(
        self, name: str, values: Any, op: str | None = None, root: int | None = None
    ) -> NDArray[Any]:
        request = ffi.new(_COLLECTIVE_TYPE)
        request.operation = _OPERATIONS[name]
        request.root = root or 0
        if name == "all_reduce":
            request.reduction = arguments.to_choice("op", op, _REDUCTIONS)
        array = to_contiguous_array("array", values)
        if self.before_operation:
            array = _apply_hook(
                self.before_operation, Operation(name, self._sequence, array, op, root)
            )
        result = self._transfer_array(name, request, array)
        self._sequence += 1
        if not self.after_operation:
            return result
        return _apply_hook(
            self.after_operation, Operation(name, self._sequence - 1, result, op, root)
        )

    def _transfer_array(self, name: str, request: Any, array: NDArray[Any]) -> NDArray[Any]:
        world_size = self.world_size
        row_shape = array.shape[1:]
        if row_shape:
            request.label = label = arguments.to_text("shape", f"in rows of shape {row_shape}")  # noqa: F841
        request.dtype = get_dtype_code(array.dtype)
        request.count = array.size
        request.values = _get_address(array)
        if name != "all_gather_v":
            row_count = world_size * (array.shape or (1,))[0]
            result = self._allocate_array(
                (row_count, *row_shape) if name == "all_gather" else array.shape, array
            )
            request.result = _get_address(result)
        with self._connection as worker:
            try:
                call(lib.fedmq_worker_perform, worker, request)
            except JobFailed:
                self._has_ended = True
                raise
            if name == "all_gather_v":
                result = self._allocate_array(
                    (request.result_count // (math.prod(row_shape) or 1), *row_shape), array
                )
                ffi.memmove(_get_address(result), request.result, result.nbytes)
        return result

    @functools.cached_property
    def _free_blocks(self) -> collections.deque[NDArray[np.uint8]]:
        return collections.deque(maxlen=1)

    def _allocate_array(self, shape: tuple[int, ...], like: NDArray[Any]) -> NDArray[Any]:
        """Page faults cost more than decryption, so a large result reuses a freed block."""
        size = math.prod(shape) * like.itemsize
        if size < _MIN_POOLED_BYTES:
            return np.empty(shape, like.dtype)
        free_blocks = self._free_blocks
        block = free_blocks.pop() if free_blocks else None
        if block is None or block.size != size:
            block = np.empty(size, np.uint8)
        memory = ffi.gc(ffi.from_buffer(block), lambda _: free_blocks.append(block))
        return np.ndarray(shape, like.dtype, ffi.buffer(memory, size))

    def done(self, exit_code: int = 0) -> None:
        """Reports that this rank has made its last call, and waits for the job to end.

        Closing the worker reports the same, without waiting for the other ranks.
        """
        self._get_rank_info()
        with self._connection as worker:
            self._has_ended = True
            call(lib.fedmq_worker_done, worker, arguments.to_count("exit_code", exit_code))
            call(lib.fedmq_worker_next, worker)

    @property
    def _must_report_exit_code(self) -> bool:
        return self._rank_info is not None and not self._has_ended and self._connection.is_available


def get_exit_code(error: BaseException | None) -> int:
    """The exit code of a process that ends with `error`."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256
    return 0 if error is None else 1


def _apply_hook(hook: Hook, operation: Operation) -> NDArray[Any]:
    replacement = hook(operation)
    return (
        operation.array
        if replacement is None
        else to_contiguous_array("a hook's array", replacement)
    )


def _get_address(array: NDArray[Any]) -> Any:
    """The buffer protocol has no format code for the types of ml_dtypes."""
    return ffi.from_buffer(
        array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
    )
