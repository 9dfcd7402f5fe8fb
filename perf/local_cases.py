"""Benchmark cases that run without a broker: the fold kernel and `fedmq aggregate`."""

import json
import os
import statistics
import subprocess
import sys
import time

import safetensors.numpy

from perf.harness import BUILD, FEDMQ, ROOT, Trial
from perf.session import Session
from perf.workload import DTYPES, MB, BenchmarkError, Workload, generate_tensors, verify_model

FILE_COUNT = 8
RUN_COUNT = 3


def run_fold_kernel(session: Session) -> None:
    """the fold of 8 × 100 MB in each float type, against reading the same memory"""
    with session.open_trial("fold kernel") as trial:
        for row in json.loads(trial.run_process("kernels", BUILD / "perf_kernels", "--json")):
            if row["case"] == "fold 8 x 100 MB":
                case = f"{row['case']}, {row['dtype']}"
                session.expect_at_most(1.6, case, "time / memory read", row["ratio"])


def run_aggregate_command(session: Session) -> None:
    """`fedmq aggregate` on 8 files of 100 MB in each float type, against a NumPy script"""
    for dtype in DTYPES:
        # File i holds the model after 2i rounds, so the mean is the model after FILE_COUNT - 1.
        workload = Workload(
            FILE_COUNT, 100 * MB, tensor_count=160, round_count=FILE_COUNT - 1, dtype=dtype
        )
        with session.open_trial(f"fedmq aggregate on {workload}") as trial:
            file_names = [f"{index}.safetensors" for index in range(FILE_COUNT)]
            for index, name in enumerate(file_names):
                tensors = dict(generate_tensors(workload, 2 * index))
                safetensors.numpy.save_file(tensors, trial.directory / name)
            os.sync()
            numpy_command = [sys.executable, str(ROOT / "perf/programs/numpy_mean.py")]
            fedmq_command = [str(FEDMQ), "aggregate", "-o"]
            numpy_seconds = _time_mean_command(trial, workload, numpy_command, file_names)
            fedmq_seconds = _time_mean_command(trial, workload, fedmq_command, file_names)
            metric = f"speedup over NumPy ({fedmq_seconds:.3g} s and {numpy_seconds:.3g} s)"
            speedup = numpy_seconds / fedmq_seconds
            session.expect_at_least(5, f"aggregate {workload}", metric, speedup)


def _time_mean_command(
    trial: Trial, workload: Workload, command: list[str], file_names: list[str]
) -> float:
    output_path = trial.directory / "mean.safetensors"
    durations = []
    for _ in range(RUN_COUNT):
        output_path.unlink(missing_ok=True)
        start_time = time.monotonic()
        exit_code = subprocess.call(
            [*command, output_path, *file_names], cwd=trial.directory, stdout=subprocess.DEVNULL
        )
        if exit_code:
            raise BenchmarkError(f"{command} exited with code {exit_code}")
        durations.append(time.monotonic() - start_time)
        verify_model(safetensors.numpy.load_file(output_path), workload)
    return statistics.median(durations)
