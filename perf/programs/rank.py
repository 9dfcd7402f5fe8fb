"""One rank of a collective: python -m perf.programs.rank WORKLOAD OPERATION LIBRARY [KIT | RANK].

OPERATION is all_reduce or trees, and LIBRARY is fedmq, xgboost or gloo. XGBoost reads its server
address, rank and certificate paths from the environment.
"""

import ctypes
import sys
import time
from collections.abc import Callable

import numpy as np

from perf.workload import Array, BenchmarkError, Workload

FEATURE_COUNT = 28
TREE_COUNT = 10
MIN_ACCURACY = 0.85
FLOAT64 = SUM = 2  # values of the data type and operation enums of XGBoost's C API


def time_rounds(workload: Workload, run_round: Callable[[], object]) -> None:
    """Prints the timestamps after the last round, because a write can take longer than a round."""
    timestamps = []
    for _ in range(workload.round_count):
        run_round()
        timestamps.append(time.monotonic())
    print(
        "".join(f"round {number} at {time_s:.6f}\n" for number, time_s in enumerate(timestamps, 1))
    )


def run_all_reduce(workload: Workload, rank: int, all_reduce: Callable[[Array], Array]) -> None:
    sequence = np.arange(workload.model_bytes // 8, dtype=np.float64)
    scratch = sequence.copy()
    time_rounds(workload, lambda: all_reduce(scratch))
    expected = sequence * workload.site_count + sum(range(workload.site_count))
    if not np.array_equal(actual := all_reduce(sequence + rank), expected):
        raise BenchmarkError(f"incorrect sum: {actual}, expected {expected}")


def train_trees(workload: Workload, rank: int) -> None:
    import xgboost

    row_count = workload.model_bytes // (4 * FEATURE_COUNT)
    features = (
        np.random.default_rng(rank).normal(size=(row_count, FEATURE_COUNT)).astype(np.float32)
    )
    labels = features[:, 0] + features[:, 1] * features[:, 2] + features[:, 3:].mean(axis=1) > 0
    settings = {"objective": "binary:logistic", "max_depth": 6, "nthread": 1}
    models = []
    time_rounds(
        workload,
        lambda: models.append(
            xgboost.train(settings, xgboost.DMatrix(features, labels), TREE_COUNT)
        ),
    )
    accuracy = np.mean((models[-1].inplace_predict(features) > 0.5) == labels)
    if accuracy < MIN_ACCURACY:
        raise BenchmarkError(
            f"training accuracy is {accuracy:.3f}, expected at least {MIN_ACCURACY}"
        )


def run_fedmq_rank(workload: Workload, _operation: str, kit: str) -> None:
    import fedmq

    with fedmq.Worker(kit) as worker:
        run_all_reduce(workload, worker.rank, worker.all_reduce)


def run_xgboost_rank(workload: Workload, operation: str) -> None:
    from xgboost import collective, core

    def reduce_in_place(values: Array) -> Array:
        """Calls the C API, because collective.allreduce copies values."""
        data, count = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.size)
        core._check_call(core._LIB.XGCommunicatorAllreduce(data, count, FLOAT64, SUM))
        return values

    with collective.CommunicatorContext(dmlc_communicator="federated"):
        rank = collective.get_rank()
        if operation == "trees":
            train_trees(workload, rank)
        else:
            run_all_reduce(workload, rank, reduce_in_place)


def run_gloo_rank(workload: Workload, _operation: str, rank: str) -> None:
    import torch
    from torch import distributed

    def reduce_in_place(values: Array) -> Array:
        distributed.all_reduce(torch.from_numpy(values))
        return values

    distributed.init_process_group("gloo", rank=int(rank), world_size=workload.site_count)
    run_all_reduce(workload, int(rank), reduce_in_place)
    distributed.destroy_process_group()


if __name__ == "__main__":
    rank_functions: dict[str, Callable[..., None]] = {
        "fedmq": run_fedmq_rank,
        "xgboost": run_xgboost_rank,
        "gloo": run_gloo_rank,
    }
    rank_functions[sys.argv[3]](Workload.from_json(sys.argv[1]), sys.argv[2], *sys.argv[4:])
