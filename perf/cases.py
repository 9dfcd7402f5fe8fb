"""The benchmark cases and their targets. Each case's docstring is its line in --help."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from perf import algorithm_cases, feature_matrix, local_cases
from perf.session import Session
from perf.workload import GB, KB, MB, Link, Workload

WORKLOADS = {
    "4x100MB": Workload(4, 100 * MB, tensor_count=160, round_count=12),
    "8x100MB": Workload(8, 100 * MB, tensor_count=160, round_count=12),
    "8x1MB": Workload(8, 1 * MB, tensor_count=10, round_count=300),
    "100x1MB": Workload(100, 1 * MB, tensor_count=10, round_count=40),
    "8x4KB": Workload(8, 4 * KB, tensor_count=4, round_count=4000),
    "10000x40KB": Workload(10_000, 40 * KB, tensor_count=4, round_count=8, idle_seconds=10),
}
LARGE = WORKLOADS["4x100MB"]
DEFAULT_BUDGET_BYTES = 256 << 20  # the broker's stage_budget for a small model


def _compare_with_peers(
    session: Session, workload: Workload, peers: list[str], min_speedups: dict[str, float]
) -> None:
    peer_seconds = np.fmin.reduce([session.measure_seconds(workload, peer) for peer in peers])
    for system, bound in min_speedups.items():
        speedup = peer_seconds / session.measure_seconds(workload, system)
        session.expect_at_least(bound, workload, f"{system} speedup over the fastest peer", speedup)


def _compare_with_tcp(session: Session, workload: Workload, max_ratio: float) -> None:
    ratio = session.measure_time_ratio(workload, "fedmq", "tcp")
    session.expect_at_most(max_ratio, workload, "time / plain TCP", ratio)


def _compare_python_with_c(session: Session, workload: Workload, max_ratio: float) -> None:
    ratio = session.measure_time_ratio(workload, "python", "fedmq")
    session.expect_at_most(max_ratio, workload, "Python time / C time", ratio)


def run_4x100mb(session: Session) -> None:
    """4 sites with a 100 MB model, on every system"""
    session.interleave_systems(LARGE, ["tcp", "fedmq", "python"], 3)
    _compare_with_tcp(session, LARGE, 1.8)
    session.measure_system(LARGE, "checkpoints")
    _compare_python_with_c(session, LARGE, 1.25)
    _compare_with_peers(session, LARGE, ["flower", "flare"], {"fedmq": 7, "system-sodium": 2.5})


def run_8x100mb(session: Session) -> None:
    """8 sites with a 100 MB model, against plain TCP"""
    workload = WORKLOADS["8x100MB"]
    session.interleave_systems(workload, ["tcp", "fedmq"], 2)
    _compare_with_tcp(session, workload, 1.8)
    session.measure_system(workload, "checkpoints")


def run_8x1mb(session: Session) -> None:
    """8 sites with a 1 MB model"""
    workload = WORKLOADS["8x1MB"]
    session.interleave_systems(workload, ["tcp", "fedmq", "python", "flower"], 3)
    session.measure_system(workload, "checkpoints")
    _compare_python_with_c(session, workload, 1.5)
    _compare_with_peers(session, workload, ["flower", "flare"], {"fedmq": 7})


def run_100x1mb(session: Session) -> None:
    """100 sites with a 1 MB model; omits NVIDIA FLARE, which would need 200 processes"""
    workload = WORKLOADS["100x1MB"]
    session.measure_system(workload, "tcp")
    session.measure_system(workload, "checkpoints")
    _compare_with_peers(session, workload, ["flower"], {"fedmq": 7})


def run_8x4kb(session: Session) -> None:
    """8 sites with a 4 KB model, in rounds per second"""
    workload = WORKLOADS["8x4KB"]
    session.interleave_systems(workload, ["tcp", "fedmq"], 3)
    round_rate = 1 / session.measure_seconds(workload, "fedmq")
    session.expect_at_least(1500, workload, "rounds per second", round_rate)
    session.measure_system(workload, "checkpoints")


def run_tensor_shapes(session: Session) -> None:
    """100 MB as 20,000 small tensors, and as bfloat16"""
    baseline_seconds = session.measure_seconds(LARGE, "fedmq")
    for workload in replace(LARGE, tensor_count=20_000), replace(LARGE, dtype="BF16"):
        ratio = session.measure_seconds(workload, "fedmq") / baseline_seconds
        session.expect_at_most(1.3, workload, "time / 160 F32 tensors", ratio)


def run_memory_usage(session: Session) -> None:
    """broker memory with a 100 MB model and 4 to 64 sites"""
    for site_count, round_count in (4, 12), (20, 8), (64, 6):
        workload = replace(LARGE, site_count=site_count, round_count=round_count)
        result = session.measure_system(workload, "fedmq")
        session.expect_at_most(700, workload, "peak memory, MB", result.peak_bytes / MB)
        session.expect_at_most(10, workload, "memory growth, MB", result.growth_bytes / MB)


def run_3x2gb(session: Session) -> None:
    """broker memory with a 2 GB model and the minimum stage_budget"""
    workload = Workload(3, 2 * GB, tensor_count=160, round_count=2, stage_budget_bytes=1)
    ratio = session.measure_system(workload, "fedmq").peak_bytes / workload.model_bytes
    session.expect_at_most(2.3, workload, "peak memory / model size", ratio)


def run_many_sites(session: Session) -> None:
    """10,000 sites with a 40 KB model: time against 1,000 sites, memory and idle CPU"""
    workload = WORKLOADS["10000x40KB"]
    baseline = replace(workload, site_count=1000, round_count=20, idle_seconds=0)
    baseline_site_seconds = session.measure_seconds(baseline, "fedmq") / baseline.site_count
    result = session.measure_system(workload, "fedmq")
    ratio = result.seconds / workload.site_count / baseline_site_seconds
    session.expect_at_most(1.5, workload, "time per site / 1,000 sites", ratio)
    overhead_bytes = result.peak_bytes - DEFAULT_BUDGET_BYTES
    session.expect_at_most(600, workload, "peak memory above stage_budget, MB", overhead_bytes / MB)
    session.expect_at_most(5, workload, "idle CPU, % of a core", result.idle_cores * 100)


def run_slow_links(session: Session) -> None:
    """16 sites with a 25 MB model, a 100 Mbit/s link each, and a stage_budget of two models"""
    workload = Workload(
        16, 25 * MB, tensor_count=40, round_count=3, link=Link(100), stage_budget_bytes=50 * MB
    )
    _compare_with_tcp(session, workload, 1.15)


def run_high_latency_link(session: Session) -> None:
    """one site on a 100 Mbit/s link with a round-trip time of 100 ms"""
    link = Link(100, round_trip_ms=100)
    workload = Workload(1, 25 * MB, tensor_count=40, round_count=4, link=link)
    ratio = session.measure_time_ratio(workload, "tcp", "fedmq")
    session.expect_at_least(0.85, workload, "throughput / plain TCP", ratio)


def run_tunnel_link(session: Session) -> None:
    """one site through the tunnel, on a 100 Mbit/s link with a round-trip time of 50 ms"""
    link = Link(100, round_trip_ms=50)
    workload = Workload(1, 25 * MB, tensor_count=40, round_count=4, link=link)
    ratio = session.measure_time_ratio(workload, "fedmq", "tunnel")
    session.expect_at_least(0.8, workload, "tunnel throughput / direct", ratio)


def run_tunnel_loopback(session: Session) -> None:
    """the tunnel on loopback, against one_port, which transfers the same bytes"""
    small = WORKLOADS["8x4KB"]
    max_ratios = {replace(LARGE, round_count=4): 2, replace(small, round_count=1000): 4}
    for workload, max_ratio in max_ratios.items():
        session.measure_system(workload, "fedmq")
        ratio = session.measure_time_ratio(workload, "tunnel", "one-port")
        session.expect_at_most(max_ratio, workload, "tunnel time / one_port", ratio)


def run_compression(session: Session) -> None:
    """compressed uploads: bytes and time on 100 Mbit/s links, and time on loopback"""
    shaped = Workload(4, 5 * MB, tensor_count=40, round_count=4, link=Link(100))
    bounds = ("bf16", 1.9, 0.8), ("fp16", 1.9, 0.8), ("int8", 3.8, 0.68)
    for codec, min_compression_ratio, max_time_ratio in bounds:
        workload = replace(shaped, rule=codec)
        uncompressed = session.measure_system(shaped, "fedmq")
        compressed = session.measure_system(workload, "fedmq")
        ratio = uncompressed.uploaded_bytes / compressed.uploaded_bytes
        session.expect_at_least(min_compression_ratio, workload, "upload compression ratio", ratio)
        ratio = compressed.seconds / uncompressed.seconds
        session.expect_at_most(max_time_ratio, workload, "time / uncompressed", ratio)

        workload = replace(LARGE, rule=codec)
        ratio = session.measure_seconds(workload, "fedmq") / session.measure_seconds(LARGE, "fedmq")
        session.expect_at_most(2, workload, "time / uncompressed", ratio)


def run_status_latency(session: Session) -> None:
    """latency of status requests during 100 MB rounds"""
    workload = replace(LARGE, round_count=32, polls_status=True)
    latency_ms = session.measure_system(workload, "fedmq").request_p99_seconds * 1000
    session.expect_at_most(20, workload, "p99 status latency, ms", latency_ms)


def run_monitoring_overhead(session: Session) -> None:
    """10,000 sites with /view and /metrics requested every second, against http: off"""
    workload = replace(WORKLOADS["10000x40KB"], idle_seconds=0)
    result = session.measure_system(replace(workload, polls_http=True), "fedmq")
    ratio = result.seconds / session.measure_seconds(workload, "no-http")
    session.expect_at_most(1.02, workload, "time with HTTP polling / without HTTP", ratio)
    session.expect_at_most(200, workload, "p99 HTTP latency, ms", result.request_p99_seconds * 1000)


def run_checkpoint_overhead(session: Session) -> None:
    """overhead of the default checkpoints, with rounds of at least a second"""
    workload = replace(LARGE, site_count=20, round_count=8)
    session.interleave_systems(workload, ["fedmq", "checkpoints"], 2)
    ratio = session.measure_time_ratio(workload, "checkpoints", "fedmq")
    session.expect_at_most(1.1, workload, "time with checkpoints / without", ratio)


def run_secure_aggregation(session: Session) -> None:
    """secure aggregation of 8 sites with a 25 MB model, against Flower's SecAgg+"""
    workload = Workload(8, 25 * MB, tensor_count=40, round_count=12, rule="secure")
    _compare_with_peers(session, workload, ["flower"], {"fedmq": 5})
    session.measure_system(workload, "system-sodium")
    session.measure_system(replace(workload, rule=""), "checkpoints")


def run_secure_many_sites(session: Session) -> None:
    """secure aggregation of 500 sites with a 1 MB model, with and without range"""
    for rule in "secure", "secure, range":
        workload = Workload(500, 1 * MB, tensor_count=10, round_count=2, rule=rule)
        session.measure_system(workload, "fedmq")


def _compare_all_reduce(
    session: Session, byte_count: int, round_count: int, min_speedup: float
) -> None:
    workload = Workload(
        4, byte_count, tensor_count=1, round_count=round_count, operation="all_reduce"
    )
    speedup = session.measure_time_ratio(workload, "xgboost", "collective")
    session.expect_at_least(min_speedup, workload, "speedup over XGBoost's server", speedup)
    session.measure_system(workload, "bridge")
    session.measure_system(workload, "gloo")


def run_all_reduce_4kb(session: Session) -> None:
    """all_reduce of 4 KB across 4 ranks, against XGBoost's federated server and gloo"""
    _compare_all_reduce(session, 4 * KB, round_count=2000, min_speedup=2)


def run_all_reduce_4mb(session: Session) -> None:
    """all_reduce of 4 MB across 4 ranks, against XGBoost's federated server and gloo"""
    _compare_all_reduce(session, 4 * MB, round_count=80, min_speedup=3)


def run_all_reduce_100mb(session: Session) -> None:
    """all_reduce of 100 MB across 4 ranks, against gloo"""
    workload = Workload(4, 100 * MB, tensor_count=1, round_count=12, operation="all_reduce")
    session.interleave_systems(workload, ["collective", "gloo"], 2)
    ratio = session.measure_time_ratio(workload, "collective", "gloo")
    session.expect_at_most(2, workload, "time / gloo", ratio)


def run_xgboost_training(session: Session) -> None:
    """XGBoost training of 10 trees at 4 sites, against its federated server"""
    for data_bytes in 200 * KB, 3 * MB:
        workload = Workload(4, data_bytes, tensor_count=1, round_count=8, operation="trees")
        ratio = session.measure_time_ratio(workload, "bridge", "xgboost")
        session.expect_at_most(1, workload, "time / XGBoost's server", ratio)


CASES: dict[str, Callable[[Session], None]] = {
    "4x100MB": run_4x100mb,
    "8x100MB": run_8x100mb,
    "8x1MB": run_8x1mb,
    "100x1MB": run_100x1mb,
    "8x4KB": run_8x4kb,
    "shapes": run_tensor_shapes,
    "memory": run_memory_usage,
    "3x2GB": run_3x2gb,
    "10000x40KB": run_many_sites,
    "slow-links": run_slow_links,
    "high-latency": run_high_latency_link,
    "tunnel-link": run_tunnel_link,
    "tunnel": run_tunnel_loopback,
    "compression": run_compression,
    "fold": local_cases.run_fold_kernel,
    "aggregate": local_cases.run_aggregate_command,
    "robust": algorithm_cases.run_robust_rules,
    "optimizers": algorithm_cases.run_optimizer_rounds,
    "rules": algorithm_cases.run_rule_rounds,
    "secure": run_secure_aggregation,
    "secure-500": run_secure_many_sites,
    "reduce-4KB": run_all_reduce_4kb,
    "reduce-4MB": run_all_reduce_4mb,
    "reduce-100MB": run_all_reduce_100mb,
    "trees": run_xgboost_training,
    "status": run_status_latency,
    "monitoring-overhead": run_monitoring_overhead,
    "checkpoints": run_checkpoint_overhead,
    "pretrained": feature_matrix.run_pretrained_models,
    "features": feature_matrix.run_features,
    "startup": feature_matrix.run_startup,
    "scaling": feature_matrix.run_scaling,
}
