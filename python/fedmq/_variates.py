"""A SCAFFOLD site's control variates on disk. Each task names the one that the broker counted."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from ._calls import logger
from .errors import Invalid, NotFound
from .tensors import Params, load, save
from .worker import Task

# The key in a task's config, and the name of the metric in a reply.
VARIATE_KEY = "control_variate"
ZERO_ID = 0
LOST_ID = -1

_VERSION = 1
_FILE_NAME_PATTERN = re.compile(
    rf"v{_VERSION}-(\d+)-round-(\d+)-([0-9a-f]+)(?:-id-(\d+))?\.safetensors"
)

# A broker that crashes while saving a round resumes from the previous round.
_MIN_ENTRY_COUNT = 3
_MAX_ENTRY_COUNT = 1000


@dataclass
class _VariateEntry:
    number: int  # counts the site's replies, from 1
    round: int
    model_id: str
    variate_id: int | None
    path: Path


class Variates:
    def __init__(self, directory: Path, history_bytes: int) -> None:
        self._directory = directory
        self._history_bytes = history_bytes

    def load_counted(self, task: Task) -> tuple[int, Params]:
        """Returns the id and values of the variate that the broker counted; {} means zeros."""
        counted_id = _get_counted_id(task)
        entry = _find_counted(task, self._read_entries(task))
        if counted_id == ZERO_ID or (counted_id is None and task.round == 1):
            return ZERO_ID, {}
        if entry and (variate := _load_if_valid(entry)) is not None:
            return entry.variate_id or _compute_id(variate), variate
        logger.warning(
            "round %d: %s lacks the control variate that the broker counted, "
            "so all sites' variates restart from 0",
            task.round,
            self._get_directory(task),
        )
        return LOST_ID, {}

    def add(self, task: Task, variate: Params) -> int:
        """Saves the variate, and returns its id."""
        entries = self._read_entries(task)
        number = entries[-1].number + 1 if entries else 1
        variate_id = _compute_id(variate)
        name = f"v{_VERSION}-{number}-round-{task.round}-{task.model_id}-id-{variate_id}"
        save(variate, self._get_directory(task) / f"{name}.safetensors")
        variate_bytes = max(sum(values.nbytes for values in variate.values()), 1)
        max_count = min(
            max(self._history_bytes // variate_bytes, _MIN_ENTRY_COUNT), _MAX_ENTRY_COUNT
        )
        counted = _find_counted(task, entries)
        others = [entry for entry in entries if entry is not counted]
        for entry in others[: max(len(entries) + 1 - max_count, 0)]:
            entry.path.unlink()
        return variate_id

    def drop_uncounted(self, task: Task) -> None:
        """If `task` has no variate id, deletes the entries that its model cannot include."""
        if _get_counted_id(task) is not None:
            return
        is_uncounted = False
        for entry in self._read_entries(task):
            is_uncounted |= entry.model_id == task.model_id or entry.round >= task.round
            if is_uncounted:
                entry.path.unlink()

    def _get_directory(self, task: Task) -> Path:
        return self._directory / f"{task.job}-{task.job_id:x}"

    def _read_entries(self, task: Task) -> list[_VariateEntry]:
        directory = self._get_directory(task)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        entries = []
        for path in directory.glob("v*.safetensors"):
            match = _FILE_NAME_PATTERN.fullmatch(path.name)
            if not match:
                raise Invalid(f"{path} is not a control variate of version {_VERSION}")
            variate_id = int(match[4]) if match[4] else None
            entries.append(_VariateEntry(int(match[1]), int(match[2]), match[3], variate_id, path))
        return sorted(entries, key=lambda entry: entry.number)


def _get_counted_id(task: Task) -> int | None:
    """None if the broker has no record, as when a controller aggregates by itself."""
    return (task.config or {}).get(VARIATE_KEY)


def _find_counted(task: Task, entries: list[_VariateEntry]) -> _VariateEntry | None:
    counted_id = _get_counted_id(task)
    matches = (entry for entry in reversed(entries) if counted_id in (None, entry.variate_id))
    return next(matches, None)


def _load_if_valid(entry: _VariateEntry) -> Params | None:
    try:
        variate = load(entry.path)
    except (Invalid, NotFound):
        return None
    return variate if entry.variate_id in (None, _compute_id(variate)) else None


def _compute_id(variate: Params) -> int:
    """A hash of the values, from 1 to 2**48, so that a metric holds it exactly."""
    digest = hashlib.sha256()
    for name in sorted(variate):
        digest.update(variate[name].tobytes())
    return int.from_bytes(digest.digest()[:6], "little") + 1
