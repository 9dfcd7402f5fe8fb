"""Measures how robust rules, fedbuff and compression affect the accuracy of the demo's network."""

import argparse
import dataclasses
import functools
import gzip
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from perf.harness import BUILD, FEDMQ, Trial, enter_network_namespace
from perf.report import Rows, format_markdown, format_table
from perf.session import Session
from perf.workload import Array, get_site_name

DEMO_ROUND_COUNT = 15
DEMO_JOB = {
    "name": "job",
    "model": "initial.safetensors",
    "rounds": DEMO_ROUND_COUNT,
    "config": {"lr": 0.006},
}
DATA_DIRECTORY = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@dataclasses.dataclass(frozen=True)
class Site:
    delta_scale: float = 1  # multiplies the trained model's difference from the received model
    min_task_ms: int = 0  # the site sleeps after training until the task has taken this long


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    accuracy: float  # of the final model, in percent
    curve: list[tuple[float, float]]  # seconds and accuracy of each model that site 0 received
    update_bytes: int

    def get_seconds_to_accuracy(self, target_accuracy: float) -> float:
        times = (seconds for seconds, accuracy in self.curve if accuracy >= target_accuracy)
        return next(times, math.inf)


@functools.cache
def _load_test_set() -> tuple[Array, Array]:
    def read_idx_file(kind: str, header_bytes: int) -> Array:
        compressed = (DATA_DIRECTORY / f"t10k-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(compressed), np.uint8, offset=header_bytes)

    pixels = read_idx_file("images-idx3", 16).reshape(-1, 784) / np.float32(255)
    return pixels, read_idx_file("labels-idx1", 8)


def _compute_accuracy(model_path: Path) -> float:
    pixels, labels = _load_test_set()
    model = safetensors.numpy.load_file(model_path)
    with np.errstate(all="ignore"):  # a diverged model overflows
        hidden = np.maximum(pixels @ model["hidden"][:-1] + model["hidden"][-1], 0)
        scores = hidden @ model["output"][:-1] + model["output"][-1]
    return 100 * float(np.mean(scores.argmax(axis=1) == labels))


def run_training(sites: Sequence[Site], *, is_iid: bool = False, **settings: Any) -> TrainingResult:
    """Runs DEMO_JOB, overridden by settings, until it finishes or fails."""
    job = {**DEMO_JOB, "workflow": "fedavg", "min_sites": len(sites), **settings}
    print(f"running {len(sites)} sites with {settings}", file=sys.stderr)
    names = [get_site_name(index) for index in range(len(sites))]
    with tempfile.TemporaryDirectory() as directory, Trial(Path(directory)) as trial:
        trial.run_process("init", FEDMQ, "init", "federation", "--sites", ",".join(names))
        trial.run_process("initial", BUILD / "fashion_initial", job["model"])
        (trial.directory / "job.yaml").write_text(json.dumps(job))
        trial.start_process("broker", FEDMQ, "broker", "federation", "--job", "job.yaml")
        trial.wait_for_port()
        iid_shard_count = len(sites) if is_iid else 0
        workers = [
            trial.start_process(
                names[index],
                *(BUILD / "perf_fashion_site", f"federation/sites/{names[index]}.kit", index),
                *(iid_shard_count, site.delta_scale, site.min_task_ms),
            )
            for index, site in enumerate(sites)
        ]
        trial.wait_for_exit(*workers)
        return _read_result(trial.directory)


def _read_result(directory: Path) -> TrainingResult:
    # fashion_site.c names each snapshot after the time of its task, in microseconds.
    snapshots = {int(path.stem.rpartition("-")[2]): path for path in directory.glob("snapshot-*")}
    curve = [
        ((time_us - min(snapshots)) / 1e6, _compute_accuracy(path))
        for time_us, path in sorted(snapshots.items())
    ]
    sent_log = (directory / "federation/sites/site-0.kit.sent.jsonl").read_text().splitlines()
    accuracy = _compute_accuracy(directory / "federation/jobs/job/model.safetensors")
    return TrainingResult(accuracy, curve, max(json.loads(line)["bytes"] for line in sent_log))


def run_byzantine_sites(session: Session) -> Rows:
    """10 sites with IID data, of which 2 multiply their model delta by -10"""
    aggregators: list[dict[str, Any]] = [
        {"name": "median"},
        {"name": "trimmed_mean", "fraction": 0.2},
        {"name": "krum", "byzantine": 2},
        {"name": "multi_krum", "byzantine": 2},
        {"name": "norm_clip", "clip_norm": 1},
    ]
    sites = [Site()] * 8 + [Site(delta_scale=-10)] * 2
    baseline = run_training([Site()] * 10, is_iid=True).accuracy
    accuracy = run_training(sites, is_iid=True).accuracy
    metric = "accuracy loss under attack, points"
    session.expect_at_least(30, "mean", metric, baseline - accuracy)
    rows = [
        ["Aggregator", "Byzantine sites", "Accuracy %"],
        ["mean", "0", f"{baseline:.2f}"],
        ["mean", "2", f"{accuracy:.2f}"],
    ]
    for aggregator in aggregators:
        accuracy = run_training(sites, is_iid=True, aggregator=aggregator).accuracy
        session.expect_at_most(3, aggregator["name"], metric, baseline - accuracy)
        rows.append([aggregator["name"], "2", f"{accuracy:.2f}"])
    return rows


def _compare_time_to_accuracy(session: Session, split: str, *, is_iid: bool) -> list[str]:
    sites = [Site(min_task_ms=250)] * 3 + [Site(min_task_ms=20 * 250)]
    # Site 0 receives the result of round DEMO_ROUND_COUNT only if another round follows.
    fedavg = run_training(sites, is_iid=is_iid, rounds=DEMO_ROUND_COUNT + 1)
    target_accuracy = fedavg.curve[DEMO_ROUND_COUNT][1]
    fedbuff = run_training(sites, is_iid=is_iid, workflow="fedbuff", rounds=10 * DEMO_ROUND_COUNT)
    fedavg_seconds = fedavg.get_seconds_to_accuracy(target_accuracy)
    fedbuff_seconds = fedbuff.get_seconds_to_accuracy(target_accuracy)
    speedup = fedavg_seconds / fedbuff_seconds
    session.expect_at_least(2, split, "fedbuff speedup to the target accuracy", speedup)
    last_quarter = [accuracy for _, accuracy in fedbuff.curve[-len(fedbuff.curve) // 4 :]]
    return [
        split,
        f"{target_accuracy:.2f}",
        f"{fedavg_seconds:.1f}",
        f"{fedbuff_seconds:.1f}",
        f"{np.mean(last_quarter):.2f} ({min(last_quarter):.2f} to {max(last_quarter):.2f})",
    ]


def run_straggler(session: Session) -> Rows:
    """fedbuff against fedavg, with one of four sites 20 times slower"""
    return [
        ["Split", "Target %", "fedavg, s", "fedbuff, s", "fedbuff's last quarter, %"],
        _compare_time_to_accuracy(session, "non-IID", is_iid=False),
        _compare_time_to_accuracy(session, "IID", is_iid=True),
    ]


def run_compression(session: Session) -> Rows:
    """the demo with each compression codec"""
    codecs = "none", "bf16", "fp16", "int8"
    results = {codec: run_training([Site()] * 4, compression=codec) for codec in codecs}
    baseline, int8 = results["none"], results["int8"]
    session.expect_at_most(0.5, "int8", "accuracy loss, points", baseline.accuracy - int8.accuracy)
    ratio = baseline.update_bytes / int8.update_bytes
    session.expect_at_least(3.8, "int8", "compression ratio", ratio)
    rows = [
        [codec, f"{result.accuracy:.2f}", f"{result.update_bytes:,}"]
        for codec, result in results.items()
    ]
    return [["Compression", "Accuracy %", "Bytes per update"], *rows]


EXPERIMENTS: dict[str, Callable[[Session], Rows]] = {
    "robust": run_byzantine_sites,
    "straggler": run_straggler,
    "compression": run_compression,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./dev experiments",
        description=__doc__,
        epilog="".join(f"  {name:13}{run.__doc__}\n" for name, run in EXPERIMENTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    names = parser.parse_args().names or list(EXPERIMENTS)
    for name in set(names) - set(EXPERIMENTS):
        parser.error(f"unknown experiment {name!r}: expected one of {', '.join(EXPERIMENTS)}")
    enter_network_namespace()
    session = Session([])
    for name in names:
        print(format_table(EXPERIMENTS[name](session)), end="", flush=True)
    print(format_markdown(session))
    return 0 if all(target.is_met for target in session.targets) else 1


if __name__ == "__main__":
    sys.exit(main())
