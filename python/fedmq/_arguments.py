"""Validates arguments and converts them for C. `name` is the argument's name, for errors."""

import json
import math
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ._native import ffi

T = TypeVar("T")
Path = str | os.PathLike[str]

MAX_COUNT = 2**53


def make_type_error(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def _create_c_string(name: str, encoded: bytes) -> Any:
    if b"\0" in encoded:
        raise ValueError(f"{name} must not contain a NUL")
    return ffi.new("char[]", encoded)


def to_text(name: str, value: object) -> Any:
    if not isinstance(value, str):
        raise make_type_error(name, "a str", value)
    return _create_c_string(name, value.encode(errors="backslashreplace"))


def to_optional_text(name: str, value: object) -> Any:
    return ffi.NULL if value is None else to_text(name, value)


def to_texts(name: str, values: object) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise make_type_error(name, "a list of str", values)
    return [to_text(f"each of {name}", value) for value in values]


def to_path(name: str, value: object) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise make_type_error(name, "a path", value)
    return _create_c_string(name, os.fsencode(value))


def to_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise make_type_error(name, "True or False", value)
    return bool(value)


def to_number(name: str, value: Any) -> float:
    """Also accepts NumPy and torch scalars."""
    if not hasattr(value, "__float__") or isinstance(value, str | bytes):
        raise make_type_error(name, "a number", value)
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be one number: {error}") from None


def to_count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise make_type_error(name, "an int", value)
    if not 0 <= operator.index(value) <= MAX_COUNT:
        raise ValueError(f"{name} must be between 0 and 2**53, not {value}")
    return operator.index(value)


def to_milliseconds(name: str, seconds: object) -> int:
    """0, None and infinity all convert to 0, which means no timeout."""
    value = 0 if seconds is None else to_number(name, seconds)
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {value}")
    return math.ceil(value * 1000) if value * 1000 < MAX_COUNT else 0


def to_choice(name: str, value: object, choices: Mapping[Any, T]) -> T:
    for key, result in choices.items():
        if key == value:
            return result
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def to_mapping(name: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, dict | Mapping):
        raise make_type_error(name, "a dict", value)
    return value


def to_function(name: str, value: T) -> T:
    if not callable(value):
        raise make_type_error(name, "callable", value)
    return value


def _encode_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not a JSON type")


def to_json_object(name: str, value: object) -> Any:
    if value is None:
        return ffi.NULL
    fields = dict(to_mapping(name, value))
    try:
        return to_text(
            name,
            json.dumps(fields, allow_nan=False, ensure_ascii=False, default=_encode_json_value),
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def to_metadata(name: str, value: object) -> Any:
    if value is not None:
        for key, item in to_mapping(name, value).items():
            if not isinstance(item, str):
                raise make_type_error(f"{name}[{key!r}]", "a str", item)
    return to_json_object(name, value)
