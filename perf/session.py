"""The state of one benchmark run: its measurements, targets and failures."""

import contextlib
import dataclasses
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from perf.harness import BUILD, Measurement, Trial
from perf.systems import collectives, flare, flower, tcp
from perf.systems.fedmq_system import FedmqSystem
from perf.workload import BenchmarkError, Workload

OUTPUT_DIRECTORY = BUILD / "bench"


@dataclasses.dataclass(frozen=True)
class System:
    title: str
    run_workload: Callable[[Trial, Workload], Measurement]


SYSTEMS = {
    "tcp": System("plain TCP", tcp.run_workload),
    "fedmq": System("fedmq", FedmqSystem().run_workload),
    "checkpoints": System("fedmq, checkpoints", FedmqSystem(has_checkpoints=True).run_workload),
    "no-http": System("fedmq, http: off", FedmqSystem(has_http=False).run_workload),
    "one-port": System("fedmq, one_port", FedmqSystem(uses_one_port=True).run_workload),
    "tunnel": System("fedmq, tunnel", FedmqSystem(uses_tunnel=True).run_workload),
    "python": System("fedmq, Python", FedmqSystem(uses_python=True).run_workload),
    "system-sodium": System(
        "fedmq, system libsodium", FedmqSystem(BUILD / "system-sodium").run_workload
    ),
    "flower": System("Flower", flower.run_workload),
    "flare": System("NVIDIA FLARE", flare.run_workload),
    "collective": System("fedmq, Python ranks", collectives.run_python_api),
    "bridge": System("fedmq xgboost", collectives.run_xgboost_bridge),
    "xgboost": System("XGBoost's server, TLS", collectives.run_xgboost_server),
    "gloo": System("gloo, unencrypted", collectives.run_gloo),
}


@dataclasses.dataclass(frozen=True)
class Target:
    case: str
    metric: str
    value: float
    bound: float
    is_minimum: bool

    @property
    def is_met(self) -> bool:
        return self.value >= self.bound if self.is_minimum else self.value <= self.bound


@dataclasses.dataclass(frozen=True)
class Timing:
    """A duration without a target, which the report compares with a baseline."""

    case: str
    label: str
    seconds: float
    baseline: str
    baseline_seconds: float


class Session:
    """Deselected systems and failed trials measure as NaN. Targets with NaN values are omitted."""

    def __init__(self, systems: Collection[str]) -> None:
        self.systems = systems
        self.measurements: dict[tuple[Workload, str], Measurement] = {}
        self.targets: list[Target] = []
        self.timings: list[Timing] = []
        self.baseline_workloads: set[Workload] = set()
        self.failures: list[str] = []

    @contextlib.contextmanager
    def open_trial(self, title: str) -> Iterator[Trial]:
        """On BenchmarkError, records the failure, keeps the logs and suppresses the exception."""
        print(f"running {title}", file=sys.stderr)
        OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix="trial-", dir=OUTPUT_DIRECTORY))
        try:
            with Trial(directory) as trial:
                yield trial
        except BenchmarkError as error:
            self.failures.append(title)
            print(f"{title} failed; see {directory}\n{error}", file=sys.stderr)
        else:
            shutil.rmtree(directory)

    def measure_system(self, workload: Workload, system: str) -> Measurement:
        """Runs workload on system. The result is cached for later cases."""
        key = workload, system
        if system in self.systems and key not in self.measurements:
            self.measurements[key] = Measurement()
            with self.open_trial(f"{workload} on {SYSTEMS[system].title}") as trial:
                self.measurements[key] = SYSTEMS[system].run_workload(trial, workload)
        return self.measurements.get(key, Measurement())

    def measure_seconds(self, workload: Workload, system: str) -> float:
        return self.measure_system(workload, system).seconds

    def measure_baseline(self, workload: Workload, system: str) -> float:
        """Like measure_seconds, but workload gets no row of its own in the report."""
        self.baseline_workloads.add(workload)
        return self.measure_seconds(workload, system)

    def measure_time_ratio(self, workload: Workload, system: str, baseline_system: str) -> float:
        seconds = self.measure_seconds(workload, system)
        return seconds / self.measure_seconds(workload, baseline_system)

    def interleave_runs(self, pairs: list[tuple[Workload, str]], run_count: int) -> None:
        """Runs the pairs round-robin and merges each pair's rounds, to cancel the host's drift."""
        for workload, system in pairs:
            self.measure_system(workload, system)
        selected_pairs = [pair for pair in pairs if pair[1] in self.systems]
        for workload, system in selected_pairs * (run_count - 1):
            with self.open_trial(f"{workload} on {SYSTEMS[system].title}, repeated") as trial:
                measurement = SYSTEMS[system].run_workload(trial, workload)
                self.measurements[workload, system].merge_rounds(measurement)

    def interleave_systems(self, workload: Workload, systems: list[str], run_count: int) -> None:
        self.interleave_runs([(workload, system) for system in systems], run_count)

    def add_timing(
        self, case: str, label: str, seconds: float, baseline: str, baseline_seconds: float
    ) -> None:
        self.timings.append(Timing(case, label, seconds, baseline, baseline_seconds))

    def expect_at_least(self, bound: float, case: object, metric: str, value: float) -> None:
        self._add_target(Target(str(case), metric, float(value), bound, is_minimum=True))

    def expect_at_most(self, bound: float, case: object, metric: str, value: float) -> None:
        self._add_target(Target(str(case), metric, float(value), bound, is_minimum=False))

    def _add_target(self, target: Target) -> None:
        if not math.isnan(target.value):
            self.targets.append(target)
