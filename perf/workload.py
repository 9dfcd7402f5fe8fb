"""The workload that every system runs, and the verification of its result.

Each site adds a constant to every value. The weighted mean of the constants is exactly 1 and all
values are small integers, so the expected final model is the initial model plus the round count,
and an error in any round persists to the end. cli/bench_sites.c implements the same sites.
"""

import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

KB, MB, GB = 10**3, 10**6, 10**9
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}

# A prime, so that a block written at the wrong offset differs from the expected values.
VALUE_PERIOD = 61

# Flower and NVIDIA FLARE accumulate in float32.
FLOAT32_TOLERANCE = 0.01

SECURE_THRESHOLD = 6


class BenchmarkError(Exception):
    """A trial failed or produced an incorrect result."""


@dataclasses.dataclass(frozen=True)
class Rule:
    job_settings: dict[str, Any]
    # The expected change of every value in the given round, for an even number of sites.
    get_delta: Callable[[int], float]
    tolerance: float = 0


RULES = {
    "": Rule({}, lambda _: 1),
    "bf16": Rule({"compression": "bf16"}, lambda _: 1),
    "fp16": Rule({"compression": "fp16"}, lambda _: 1),
    "int8": Rule({"compression": "int8"}, lambda _: 1, 1e-4),
    "median": Rule({"aggregator": "median"}, lambda _: 3),
    "trimmed_mean": Rule({"aggregator": {"name": "trimmed_mean", "fraction": 0.25}}, lambda _: 3),
    "krum": Rule({"aggregator": "krum"}, lambda _: 7),
    "norm_clip": Rule({"aggregator": {"name": "norm_clip", "clip_norm": 1e9}}, lambda _: 3),
    "privacy": Rule(
        {"privacy": {"clip_norm": 1e9, "noise_multiplier": 1e-12, "tied": []}}, lambda _: 3, 0.01
    ),
    "scaffold": Rule({"workflow": "scaffold"}, lambda _: 3),
    "fedbuff": Rule({"workflow": "fedbuff", "buffer_size": 8}, lambda _: 3),
    "secure": Rule(
        {"secure_aggregation": {"threshold": SECURE_THRESHOLD}, "checkpoint_every": 1},
        lambda _: 1,
        1e-4,
    ),
    "secure, range": Rule(
        {
            "secure_aggregation": {"threshold": SECURE_THRESHOLD, "range": 8},
            "max_weight": 3,
            "checkpoint_every": 1,
        },
        lambda _: 1,
        1e-4,
    ),
    "momentum": Rule({"optimizer": "momentum"}, lambda n: (1 - 0.9**n) / 0.1, 0.01),
    "yogi": Rule(
        {"optimizer": {"name": "yogi", "learning_rate": 1}},
        lambda n: (1 - 0.9**n) / ((0.01 * n) ** 0.5 + 1e-3),
        0.01,
    ),
}


@dataclasses.dataclass(frozen=True)
class Link:
    """A symmetric, dedicated link between one site and the server."""

    megabits_per_second: int
    round_trip_ms: int = 0


@dataclasses.dataclass(frozen=True)
class Workload:
    site_count: int
    model_bytes: int
    tensor_count: int
    round_count: int  # the first quarter is warm-up
    dtype: str = "F32"
    link: Link | None = None
    stage_budget_bytes: int | None = None
    idle_seconds: int = 0  # between connecting and the first round
    polls_status: bool = False
    polls_http: bool = False  # requests /view and /metrics
    rule: str = ""  # a key of RULES
    # For a collective: "all_reduce", or "trees" on model_bytes of training data per site.
    operation: str = ""

    def __str__(self) -> str:
        unit_bytes, unit_name = next(
            unit for unit in ((GB, "GB"), (MB, "MB"), (KB, "KB")) if unit[0] <= self.model_bytes
        )
        parts = [f"{self.site_count:,} × {self.model_bytes // unit_bytes} {unit_name}"]
        if self.dtype != "F32":
            parts.append(self.dtype)
        if self.tensor_count > 1000:
            parts.append(f"{self.tensor_count:,} tensors")
        if self.link:
            parts.append(f"{self.link.megabits_per_second} Mbit/s")
        if self.link and self.link.round_trip_ms:
            parts.append(f"{self.link.round_trip_ms} ms")
        if self.stage_budget_bytes:
            parts.append("small budget")
        if self.polls_status:
            parts.append("status polling")
        if self.polls_http:
            parts.append("HTTP polling")
        if self.rule:
            parts.append(self.rule)
        if self.operation:
            parts.append(self.operation)
        return ", ".join(parts)

    def divide_rounds(self, divisor: int) -> "Workload":
        """Returns a copy with round_count / divisor rounds, at least 8, for a slow system."""
        return dataclasses.replace(self, round_count=max(self.round_count // divisor, 8))

    def to_json(self) -> str:
        """Serializes the fields that a child process needs."""
        keys = "site_count", "model_bytes", "tensor_count", "round_count"
        return json.dumps({key: getattr(self, key) for key in keys})

    @classmethod
    def from_json(cls, text: str) -> "Workload":
        return cls(**json.loads(text))


def get_site_name(index: int) -> str:
    return f"site-{index}"


def get_site_update(index: int, site_count: int) -> tuple[int, int]:
    """Returns the constant that the site adds, and its weight."""
    if index % 2:
        return -1, 3
    return (1, 2) if index == site_count - 1 else (7, 1)


def generate_tensors(workload: Workload, round_count: int) -> Iterator[tuple[str, Array]]:
    """Yields the expected tensors after round_count rounds, sorted by name."""
    dtype = np.dtype(DTYPES[workload.dtype])
    value_count = workload.model_bytes // workload.tensor_count // dtype.itemsize
    total_delta = sum(map(RULES[workload.rule].get_delta, range(1, round_count + 1)))
    pattern = (np.arange(value_count + VALUE_PERIOD) % VALUE_PERIOD + total_delta).astype(dtype)
    for index in range(workload.tensor_count):
        yield f"layer.{index:05}", pattern[index % VALUE_PERIOD :][:value_count]


def create_initial_model(workload: Workload) -> dict[str, Array]:
    return {name: values.copy() for name, values in generate_tensors(workload, 0)}


def verify_model(model: Mapping[str, Array], workload: Workload, tolerance: float = 0) -> None:
    tolerance = max(tolerance, RULES[workload.rule].tolerance)
    for name, expected in generate_tensors(workload, workload.round_count):
        if not np.abs(model[name] - expected).max() <= tolerance:
            raise BenchmarkError(f"incorrect mean in {name}: {model[name]}, expected {expected}")


def print_round_timestamp(round_number: int) -> None:
    """Reports the time to the harness. Call it at the same point of every round."""
    print(f"round {round_number} at {time.monotonic():.6f}", flush=True)
