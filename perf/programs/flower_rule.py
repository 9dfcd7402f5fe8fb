"""Times a Flower aggregation function: python -m perf.programs.flower_rule RULE WORKLOAD."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.server.strategy import aggregate

from perf.workload import Workload

RULES: dict[str, Callable[[Any], object]] = {
    "median": aggregate.aggregate_median,
    "trimmed_mean": lambda results: aggregate.aggregate_trimmed_avg(results, 0.25),
    "krum": lambda results: aggregate.aggregate_krum(results, 2, 0),
}


def main(rule: str, workload: Workload) -> None:
    random = np.random.default_rng(0)
    value_count = workload.model_bytes // workload.tensor_count // 4
    results = [
        ([random.random(value_count, np.float32) for _ in range(workload.tensor_count)], 1)
        for _ in range(workload.site_count)
    ]
    for _ in range(2):
        start_time = time.monotonic()
        RULES[rule](results)
        print(time.monotonic() - start_time)


if __name__ == "__main__":
    main(sys.argv[1], Workload.from_json(sys.argv[2]))
