"""The entries of a state dict that are not single tensors: lists of arrays, and non-tensors.

Keras has a list of arrays for each layer. Item i of the list NAME is the tensor NAME#i.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping, Sized
from numbers import Number
from typing import Any

from ._calls import logger

_LIST_ITEM = re.compile(r"(.*)#(0|[1-9][0-9]*)", re.DOTALL)

_logged_names: set[object] = set()


def is_array(value: object) -> bool:
    """Also for the tensors of torch, TensorFlow and JAX, and for NumPy's scalars."""
    return hasattr(value, "__array__")


def is_array_list(value: object) -> bool:
    """A list of scalars alone is one tensor."""
    return (
        isinstance(value, list | tuple)
        and all(map(is_array, value))
        and (not value or any(len(getattr(item, "shape", ())) > 0 for item in value))
    )


def _may_hold_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        values = value.values()
        return any(not isinstance(item, Number) and _may_hold_tensors(item) for item in values)
    if isinstance(value, list | tuple):
        return any(map(_may_hold_tensors, value))
    if isinstance(value, str | bytes | set | frozenset):
        return False
    return isinstance(value, Number | Sized) or is_array(value) or hasattr(value, "state_dict")


def is_local(name: object, value: object) -> bool:
    """True for an entry that is not sent. An entry that may hold weights is always sent."""
    if str(name).endswith("_extra_state"):
        return not is_array(value)
    return not is_array_list(value) and not _may_hold_tensors(value)


def flatten_entries(params: Mapping[Any, Any], tensor_names: Container[str]) -> Mapping[Any, Any]:
    """Splits lists and omits non-tensors, except for the entries in `tensor_names`."""
    if all(map(is_array, set(map(type, params.values())))):
        return params
    flattened, local_names = {}, []
    for name, value in params.items():
        if name in tensor_names:
            entries = {name: value}
        elif is_local(name, value):
            local_names.append(name)
            continue
        elif is_array_list(value):
            entries = {f"{name}#{index}": item for index, item in enumerate(value)}
        else:
            entries = {name: value}
        if duplicates := [key for key in entries if key in flattened]:
            raise ValueError(f"params: {duplicates[0]!r} is both a name and an item of a list")
        flattened.update(entries)
    if local_names and not flattened:
        return params  # their conversion raises the error
    if new_names := [name for name in local_names if name not in _logged_names]:
        _logged_names.update(new_names)
        logger.warning("omitting entries that are not tensors: %s", ", ".join(map(repr, new_names)))
    return flattened


def find_lists(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of each list's items, in order. An incomplete list remains separate tensors."""
    all_names = dict.fromkeys(names)
    indexes: dict[str, list[int]] = {}
    for name in all_names:
        if "#" in name and (match := _LIST_ITEM.fullmatch(name)):
            indexes.setdefault(match[1], []).append(int(match[2]))
    return {
        name: [f"{name}#{index}" for index in range(len(found))]
        for name, found in indexes.items()
        if max(found) == len(found) - 1 and name not in all_names
    }
