"""Zero-copy conversion between the library's tensors and NumPy or torch, and tensor files."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Container, Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _arguments as arguments
from ._calls import NativeHandle, call, read_string
from ._describe import describe
from ._entries import find_lists, flatten_entries
from ._native import ffi, lib
from .errors import Invalid

if TYPE_CHECKING:
    import torch

Params = dict[str, NDArray[Any] | Any]  # or a list of arrays
ParamsLike = Mapping[str, Any]

# A type narrower than a byte has no arithmetic. Each item of its array is a group of values along
# the last axis, as in torch.
_F4_PAIR = np.dtype([("float4_e2m1fn_x2", "u1")])
_GROUP_SIZES = {lib.FEDMQ_F4: 2, lib.FEDMQ_F6_E2M3: 4, lib.FEDMQ_F6_E3M2: 4}

_NUMPY_TYPES: dict[int, DTypeLike] = {
    lib.FEDMQ_F64: "<f8",
    lib.FEDMQ_F32: "<f4",
    lib.FEDMQ_F16: "<f2",
    lib.FEDMQ_I64: "<i8",
    lib.FEDMQ_I32: "<i4",
    lib.FEDMQ_I16: "<i2",
    lib.FEDMQ_I8: "i1",
    lib.FEDMQ_U64: "<u8",
    lib.FEDMQ_U32: "<u4",
    lib.FEDMQ_U16: "<u2",
    lib.FEDMQ_U8: "u1",
    lib.FEDMQ_BOOL: "?",
    lib.FEDMQ_C64: "<c8",
    lib.FEDMQ_F4: _F4_PAIR,
    lib.FEDMQ_F6_E2M3: [("float6_e2m3fn_x4", "u1", 3)],
    lib.FEDMQ_F6_E3M2: [("float6_e3m2fn_x4", "u1", 3)],
}

# torch has these too, by the same names, but passes them to and from NumPy only as integers.
_ML_TYPES = {
    lib.FEDMQ_BF16: "bfloat16",
    lib.FEDMQ_F8_E4M3: "float8_e4m3fn",
    lib.FEDMQ_F8_E5M2: "float8_e5m2",
    lib.FEDMQ_F8_E8M0: "float8_e8m0fnu",
    lib.FEDMQ_F8_E4M3FNUZ: "float8_e4m3fnuz",
    lib.FEDMQ_F8_E5M2FNUZ: "float8_e5m2fnuz",
}

_CODES: dict[np.dtype[Any], int] = {np.dtype(kind): code for code, kind in _NUMPY_TYPES.items()}


@functools.cache
def _load_ml_types() -> None:
    """Imported on demand, since ml_dtypes takes longer to import than NumPy."""
    import ml_dtypes

    _CODES.update({np.dtype(getattr(ml_dtypes, name)): code for code, name in _ML_TYPES.items()})


def _get_numpy_dtype(code: int) -> np.dtype[Any]:
    if code in _ML_TYPES:
        _load_ml_types()
    return np.dtype(_ML_TYPES.get(code) or _NUMPY_TYPES[code])


def _from_torch(tensor: torch.Tensor) -> NDArray[Any]:
    import torch

    if type(tensor).__module__.startswith("torch.distributed."):
        raise TypeError(
            f"it is a {type(tensor).__name__}, of which this rank holds only a shard. On every "
            "rank, call torch.distributed.checkpoint.state_dict.get_model_state_dict(network, "
            "options=StateDictOptions(full_state_dict=True)), and send the result from rank 0"
        )
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if str(tensor.dtype) == "torch.float4_e2m1fn_x2":
        return tensor.detach().view(torch.uint8).numpy(force=True).view(_F4_PAIR)
    type_name = str(tensor.dtype).removeprefix("torch.")
    if type_name not in _ML_TYPES.values():
        return tensor.numpy(force=True)
    _load_ml_types()
    bits = torch.int16 if tensor.element_size() == 2 else torch.int8
    return tensor.detach().resolve_neg().view(bits).numpy(force=True).view(np.dtype(type_name))


def to_contiguous_array(label: str, value: Any) -> NDArray[Any]:
    """Converts `value` to a row-major, little-endian array of a supported type."""
    torch = sys.modules.get("torch")
    try:
        array = _from_torch(value) if torch and torch.is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be read: {error}") from error
    if array.dtype.type.__module__ == "ml_dtypes":
        _load_ml_types()
    dtype = array.dtype if array.dtype in _CODES else array.dtype.newbyteorder("<")
    if dtype not in _CODES:
        found = f"{type(value).__name__} of {array.dtype}"
        raise TypeError(f"{label} must be a tensor of a safetensors type, not {found}")
    return np.asarray(array, dtype, order="C")


def _convert_entry(name: str, value: Any) -> NDArray[Any]:
    return to_contiguous_array(f"params[{name!r}]", value)


get_dtype_code = _CODES.__getitem__


class Tensors:
    """An array of fedmq_tensor_t that points into the values of `params`, and keeps them alive.

    An entry that is in `tensor_names` must be one tensor.
    """

    def __init__(self, name: str, params: object, tensor_names: Container[str] = ()) -> None:
        named = flatten_entries(arguments.to_mapping(name, params), tensor_names)
        self._names, self._values = list(named), list(named.values())
        table = describe(self._names, self._values, _CODES, _convert_entry)
        self.pointer = ffi.from_buffer("fedmq_tensor_t[]", table)
        self.count = len(self._names)


def create_native_params(name: str, params: object) -> NativeHandle:
    """A fedmq_params_t from a dict, or from the file at a path."""
    if isinstance(params, str) or hasattr(params, "__fspath__"):
        return NativeHandle(
            call(lib.fedmq_params_load, arguments.to_path(name, params)), _release_params
        )
    tensors = Tensors(name, params)
    return NativeHandle(call(lib.fedmq_params_new, tensors.pointer, tensors.count), _release_params)


_release_params = lib.fedmq_params_release


def _get_array_shape(tensor: Any) -> tuple[int, ...]:
    shape = [tensor.shape[axis] for axis in range(tensor.rank)]
    if group_size := _GROUP_SIZES.get(tensor.dtype):
        if shape[-1] % group_size:
            raise Invalid(
                f"tensor {read_string(tensor.name)!r}: an array of its type needs a last dimension "
                f"that is a multiple of {group_size}, not {shape[-1]}"
            )
        shape[-1] //= group_size
    return tuple(shape)


class _Layout:
    """The tensors' positions in a block, as parallel lists, so that `map` iterates in C."""

    def __init__(self, params: Any) -> None:
        tensors = [lib.fedmq_params_at(params, i) for i in range(lib.fedmq_params_count(params))]
        start = ffi.cast("char *", lib.fedmq_params_data(params))
        self.id = _get_layout_id(params)
        self.bytes = lib.fedmq_params_bytes(params)
        self.names = [read_string(tensor.name) for tensor in tensors]
        self.name_set = frozenset(self.names)
        self.lists = find_lists(self.names)
        self.dtypes = [_get_numpy_dtype(tensor.dtype) for tensor in tensors]
        self.shapes = [_get_array_shape(tensor) for tensor in tensors]
        self.offsets = [ffi.cast("char *", tensor.data) - start for tensor in tensors]


def _get_layout_id(params: Any) -> bytes:
    return bytes(ffi.buffer(lib.fedmq_params_layout_id(params), lib.FEDMQ_ID_BYTES))


_cached_layout: _Layout | None = None


def get_layout(params: Any) -> _Layout:
    global _cached_layout
    layout = _cached_layout
    if layout is None or layout.id != _get_layout_id(params):
        layout = _cached_layout = _Layout(params)
    return layout


def create_views(params: Any) -> Params:
    """Writable views of a fedmq_params_t. Freeing the last view releases `params`."""
    handle = NativeHandle(params, _release_params)
    layout = get_layout(params)
    data = ffi.gc(lib.fedmq_params_data(params), lambda _: handle.release())
    block = repeat(ffi.buffer(data, layout.bytes))
    view: Callable[..., NDArray[Any]] = np.ndarray
    arrays = map(view, layout.shapes, layout.dtypes, block, layout.offsets)
    named: Params = dict(zip(layout.names, arrays, strict=True))
    for name, item_names in layout.lists.items():
        named[name] = [named.pop(item_name) for item_name in item_names]
    return named


def to_torch(params: Mapping[str, NDArray[Any]]) -> dict[str, torch.Tensor]:
    """The same memory as torch tensors, for `load_state_dict`. Read-only arrays are copied."""
    import torch

    def convert(array: Any) -> Any:
        if isinstance(array, list):
            return list(map(convert, array))
        array = np.require(array, requirements="W")
        if array.dtype == _F4_PAIR:
            return torch.from_numpy(array.view("u1")).view(torch.float4_e2m1fn_x2)
        if array.dtype.type.__name__ not in _ML_TYPES.values():
            return torch.from_numpy(array)
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    return {name: convert(array) for name, array in arguments.to_mapping("params", params).items()}


def load(path: arguments.Path) -> Params:
    """Reads a safetensors file, an index of shards, or a directory that contains either."""
    return create_views(call(lib.fedmq_params_load, arguments.to_path("path", path)))


def save(params: ParamsLike, path: arguments.Path) -> None:
    """Writes a safetensors file, atomically. Tied tensors are stored once under each name."""
    copy = create_native_params("params", arguments.to_mapping("params", params))
    call(lib.fedmq_params_save, copy.pointer, arguments.to_path("path", path))
