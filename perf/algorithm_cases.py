"""Benchmark cases for aggregation rules other than the weighted mean."""

import json
from dataclasses import replace

from perf.harness import BUILD, TUNED_MALLOC
from perf.session import Session
from perf.workload import MB, RULES, Workload

WORKLOAD = Workload(8, 100 * MB, tensor_count=160, round_count=12)
ROBUST_RULES = "median", "trimmed_mean", "krum"


def run_robust_rules(session: Session) -> None:
    """median, trimmed mean and Krum of 8 × 100 MB in memory, against Flower's functions"""
    for rule in ROBUST_RULES:
        with session.open_trial(f"{rule} in memory") as trial:
            settings = json.dumps(RULES[rule].job_settings)
            output = trial.run_process(
                "rule", BUILD / "perf_rules", WORKLOAD.site_count, WORKLOAD.model_bytes, settings
            )
            fedmq_seconds = min(map(float, output.split()))
            trial.env |= TUNED_MALLOC
            flower = trial.start_module("flower", "flower_rule", rule, WORKLOAD.to_json())
            trial.wait_for_exit(flower)
            flower_seconds = min(map(float, flower.output.split()[-2:]))
            metric = f"speedup over Flower ({fedmq_seconds:.3g} s and {flower_seconds:.3g} s)"
            speedup = flower_seconds / fedmq_seconds
            session.expect_at_least(20, f"{rule} of {WORKLOAD}", metric, speedup)


def run_optimizer_rounds(session: Session) -> None:
    """rounds of 8 × 100 MB with momentum and with Yogi, against the weighted mean"""
    workloads = [replace(WORKLOAD, rule=rule) for rule in ("momentum", "yogi")]
    session.interleave_runs([(workload, "fedmq") for workload in (WORKLOAD, *workloads)], 2)
    baseline_seconds = session.measure_seconds(WORKLOAD, "fedmq")
    for workload in workloads:
        ratio = session.measure_seconds(workload, "fedmq") / baseline_seconds
        session.expect_at_most(1.25, workload, "time / weighted mean", ratio)


def run_rule_rounds(session: Session) -> None:
    """rounds of 8 × 100 MB with each robust rule, privacy, SCAFFOLD and FedBuff"""
    for rule in *ROBUST_RULES, "norm_clip", "privacy", "scaffold", "fedbuff":
        session.measure_system(replace(WORKLOAD, round_count=8, rule=rule), "fedmq")
