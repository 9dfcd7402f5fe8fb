"""Benchmark cases for each feature and site interface, for startup, and for tenfold scaling."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from perf.echo_federation import SITE_COMMANDS, SITES, EchoFederation, Topology
from perf.harness import FEDMQ, Trial
from perf.session import Session
from perf.workload import KB, Workload

PRETRAINED_MODELS = {"ResNet-50": "resnet50.a1_in1k", "BERT": "bert-base-uncased", "GPT-2": "gpt2"}

NO_CHECKPOINTS = {"checkpoint_every": 0}
# The topology and the job settings of each feature.
FEATURES: dict[str, tuple[Topology, dict[str, Any]]] = {
    "mean": ("direct", NO_CHECKPOINTS),
    "relay": ("direct", {"workflow": "cyclic", **NO_CHECKPOINTS}),
    "two leaves": ("tiers", NO_CHECKPOINTS),
    "tunnel": ("tunnel", NO_CHECKPOINTS),
    "int8": ("direct", {"compression": "int8", **NO_CHECKPOINTS}),
    "secure": ("direct", {"secure_aggregation": {"threshold": 3}}),
}


def _get_pretrained_path(name: str) -> Path:
    return Path(os.environ["FEDMQ_MODELS"], f"{PRETRAINED_MODELS[name]}.safetensors")


def _create_synthetic_model(trial: Trial, tensor_count: int, values_per_tensor: int) -> Path:
    path = trial.directory / f"{tensor_count}.safetensors"
    rows = np.random.default_rng(0).random((tensor_count, values_per_tensor), np.float32)
    safetensors.numpy.save_file({f"layer.{i}.weight": row for i, row in enumerate(rows)}, path)
    return path


def _get_steady_state_median(durations: list[float]) -> float:
    """Discards the first third of durations as warm-up."""
    return statistics.median(durations[len(durations) // 3 :])


def _measure_feature(session: Session, model: str | None, feature: str, round_count: int) -> None:
    """model is a key of PRETRAINED_MODELS, or None for a synthetic model of 30 KB."""
    model_bytes = _get_pretrained_path(model).stat().st_size if model else 30 * KB
    baseline = Workload(len(SITES), model_bytes, tensor_count=1, round_count=max(round_count, 8))
    tcp_seconds = session.measure_baseline(baseline, "tcp")
    case = f"4 × {model or '30 KB'}, {feature}"
    topology, settings = FEATURES[feature]
    with session.open_trial(case) as trial:
        federation = EchoFederation(trial, topology)
        path = _get_pretrained_path(model) if model else _create_synthetic_model(trial, 30, 250)
        for interface in SITE_COMMANDS:
            durations = federation.run_job(
                path, interface, name=interface, rounds=round_count, **settings
            )
            seconds = _get_steady_state_median(durations)
            session.add_timing(case, interface, seconds, "plain TCP", tcp_seconds)


def run_pretrained_models(session: Session) -> None:
    """rounds of ResNet-50, BERT and GPT-2 with C, Python and command sites"""
    for model in PRETRAINED_MODELS:
        _measure_feature(session, model, "mean", 6 if model == "ResNet-50" else 4)


def run_features(session: Session) -> None:
    """rounds of ResNet-50 and 30 KB with relay, tiers, the tunnel, int8 and secure aggregation"""
    for feature in FEATURES:
        if feature != "mean":
            _measure_feature(session, "ResNet-50", feature, 4)
        _measure_feature(session, None, feature, 60)


def _measure_minimum(federation: EchoFederation, *command: object, run_count: int = 5) -> float:
    return min(federation.time_command(*command) for _ in range(run_count))


def _restart_broker(federation: EchoFederation) -> float:
    """Returns the seconds from the new broker's start to its first status response."""
    federation.trial.kill_process(federation.broker)
    start_time = time.monotonic()
    federation.broker = federation.start_broker()
    federation.time_admin_command("status")
    return time.monotonic() - start_time


def _measure_process_startup(session: Session, federation: EchoFederation) -> None:
    true = "`true`", _measure_minimum(federation, "true")
    numpy = "`import numpy`", _measure_minimum(federation, sys.executable, "-c", "import numpy")
    for label, command, baseline in (
        ("`fedmq --version`", (FEDMQ, "--version"), true),
        ("`fedmq status`", (FEDMQ, "status", "--kit", "root/admin.kit"), true),
        ("`import fedmq`", (sys.executable, "-c", "import fedmq"), numpy),
    ):
        session.add_timing("startup", label, _measure_minimum(federation, *command), *baseline)
    session.add_timing("startup", "broker, to first response", _restart_broker(federation), *true)


def _measure_job_commands(session: Session, federation: EchoFederation) -> None:
    model_path = _get_pretrained_path("BERT")
    copy_command = "dd", f"if={model_path}", "of=copy", "bs=4M", "conv=fsync"
    copy = "copy with fsync", _measure_minimum(federation, *copy_command, run_count=2)

    submit_seconds = federation.submit_job(model_path, rounds=99)
    session.add_timing("BERT", "`fedmq submit`", submit_seconds, *copy)

    fetch_command = "fetch", "job", "-o", "fetched.safetensors"
    fetch_seconds = min(federation.time_admin_command(*fetch_command) for _ in range(2))
    session.add_timing("BERT", "`fedmq fetch`", fetch_seconds, *copy)

    start_time = time.monotonic()
    _restart_broker(federation)
    federation.trial.wait_for_output("waiting for 4 sites", federation.broker, poll_seconds=0.005)
    session.add_timing("BERT", "resume after SIGKILL", time.monotonic() - start_time, *copy)


def run_startup(session: Session) -> None:
    """process startup against `true`; submit, fetch and resume against a file copy"""
    with session.open_trial("startup") as trial:
        federation = EchoFederation(trial)
        _measure_process_startup(session, federation)
        _measure_job_commands(session, federation)


def _measure_tensor_scaling(session: Session, federation: EchoFederation) -> None:
    def measure_seconds_per_tensor(interface: str, tensor_count: int) -> float:
        model_path = _create_synthetic_model(federation.trial, tensor_count, 16)
        durations = federation.run_job(
            model_path, interface, f"{interface}{tensor_count}", rounds=4
        )
        return _get_steady_state_median(durations) / tensor_count

    for interface in SITE_COMMANDS:
        baseline = "10,000 tensors", measure_seconds_per_tensor(interface, 10_000)
        seconds = measure_seconds_per_tensor(interface, 100_000)
        session.add_timing("100,000 tensors, per tensor", interface, seconds, *baseline)


def _measure_round_scaling(session: Session, federation: EchoFederation, model_path: Path) -> None:
    durations = federation.run_job(model_path, "C", "long", rounds=20_000)
    first, last = statistics.median(durations[:2000]), statistics.median(durations[-2000:])
    session.add_timing("20,000 rounds", "last 2,000 rounds", last, "first 2,000 rounds", first)


def _measure_job_scaling(session: Session, federation: EchoFederation, model_path: Path) -> None:
    def measure_waiting_jobs(first_index: int, job_count: int) -> tuple[float, float]:
        """Submits jobs up to job_count. Returns the time of a round and of the last 99 submits."""
        submit_durations = [
            federation.submit_job(model_path, f"idle{index}", rounds=1)
            for index in range(first_index, job_count)
        ]
        durations = federation.run_job(model_path, "C", f"active{job_count}", rounds=2000)
        return _get_steady_state_median(durations), _get_steady_state_median(submit_durations[-99:])

    baselines = measure_waiting_jobs(0, 99)
    results = measure_waiting_jobs(99, 990)
    labels = "round of another job", "`fedmq submit`"
    for label, seconds, baseline_seconds in zip(labels, results, baselines, strict=True):
        session.add_timing("990 waiting jobs", label, seconds, "99 jobs", baseline_seconds)


def run_scaling(session: Session) -> None:
    """time per tensor, round and job when their number grows tenfold"""
    with session.open_trial("scaling") as trial:
        federation = EchoFederation(trial)
        _measure_tensor_scaling(session, federation)
        model_path = _create_synthetic_model(trial, 1, 16)
        _measure_round_scaling(session, federation, model_path)
        _measure_job_scaling(session, federation, model_path)
