"""Runs the processes of one trial, samples its server, and computes a Measurement."""

import contextlib
import dataclasses
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import psutil

from perf.workload import BenchmarkError, Workload

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / os.environ.get("FEDMQ_BUILD", "build")
FEDMQ = BUILD / "fedmq"
PORT = 7700  # always free: the benchmark runs in its own network namespace
TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.1

# Flower and NVIDIA FLARE are faster when glibc never returns memory to the kernel.
TUNED_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
}


def enter_network_namespace() -> None:
    """Re-executes this program in a new network namespace that has only loopback."""
    if os.environ.pop("FEDMQ_BENCH_IS_ISOLATED", None):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        # SystemExit unwinds the current Trial, which kills its processes.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    env = {**os.environ, "FEDMQ_BENCH_IS_ISOLATED": "1"}
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], env)


@dataclasses.dataclass
class Measurement:
    """Statistics of the rounds after the warm-up. CPU time and memory are the server's."""

    seconds: float = np.nan  # median of round_seconds
    cpu_seconds: float = np.nan  # mean per round
    peak_bytes: float = np.nan
    growth_bytes: float = np.nan  # increase of peak_bytes over the second half of the rounds
    uploaded_bytes: float = np.nan  # on shaped links, in all rounds, including headers and ACKs
    idle_cores: float = np.nan
    request_p99_seconds: float = np.nan
    round_seconds: list[float] = dataclasses.field(default_factory=list)

    def merge_rounds(self, other: "Measurement") -> None:
        self.round_seconds += other.round_seconds
        self.seconds = float(np.median(self.round_seconds))
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)


class ChildProcess:
    def __init__(self, arguments: list[str], log_path: Path, env: Mapping[str, str]) -> None:
        self.log_path = log_path
        with log_path.open("wb") as log_file:
            self.popen = subprocess.Popen(
                arguments,
                cwd=log_path.parent,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        self.pid = self.popen.pid
        self._command = shlex.join(arguments)[:300]

    @property
    def output(self) -> str:
        return self.log_path.read_text(errors="replace")

    def has_exited(self) -> bool:
        """Raises BenchmarkError if the exit code is not 0."""
        code = self.popen.poll()
        if code:
            raise BenchmarkError(f"{self._command} exited with code {code}:\n{self.output[-3000:]}")
        return code is not None


class ResourceSampler(threading.Thread):
    """Periodically samples the total CPU time and peak resident memory of a set of processes."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self._processes = {psutil.Process(pid)}
        self._usage_by_pid: dict[int, tuple[float, int]] = {}
        self._stop_event = threading.Event()
        self.samples: list[tuple[float, float, int]] = []  # timestamp, CPU seconds, peak bytes
        self.start()

    def add_descendants(self) -> None:
        descendants = (process.children(recursive=True) for process in self._processes)
        self._processes = self._processes.union(*descendants)

    def _record_sample(self) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.Error, OSError):
                cpu = process.cpu_times()
                status = Path(f"/proc/{process.pid}/status").read_text()
                if peak := re.search(r"VmHWM:\s*(\d+)", status):
                    self._usage_by_pid[process.pid] = (cpu.user + cpu.system, int(peak[1]) * 1024)
        cpu_seconds, peak_bytes = zip(*self._usage_by_pid.values(), strict=True)
        self.samples.append((time.monotonic(), sum(cpu_seconds), sum(peak_bytes)))

    def run(self) -> None:
        self._record_sample()
        while not self._stop_event.wait(POLL_SECONDS):
            self._record_sample()
        self._record_sample()

    def stop(self) -> None:
        self._stop_event.set()
        self.join()

    def get_usage(self, start_time: float, end_time: float) -> tuple[float, float]:
        """Returns the CPU seconds used in the interval, and the increase of the peak in bytes."""
        timestamps, *columns = np.array(self.samples).T
        cpu, peak = (np.interp([start_time, end_time], timestamps, column) for column in columns)
        return float(cpu[1] - cpu[0]), float(peak[1] - peak[0])


class Trial(contextlib.ExitStack):
    """Runs processes in one working directory, and kills them on exit."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        python_path = f"{ROOT}:{BUILD / 'python'}"
        self.env = {**os.environ, "PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"}
        self._children: list[ChildProcess] = []

    def start_process(self, name: str, *arguments: object) -> ChildProcess:
        child = ChildProcess(list(map(str, arguments)), self.directory / f"{name}.log", self.env)
        self._children.append(child)
        self.callback(_kill_process_tree, child.popen)
        return child

    def start_module(self, name: str, module: str, *arguments: object) -> ChildProcess:
        return self.start_process(name, sys.executable, "-m", f"perf.programs.{module}", *arguments)

    def run_process(self, name: str, *arguments: object) -> str:
        child = self.start_process(name, *arguments)
        self.wait_for_exit(child)
        return child.output

    def kill_process(self, child: ChildProcess) -> None:
        """Sends SIGKILL to child without failing the trial."""
        child.popen.kill()
        child.popen.wait()
        self._children.remove(child)

    def start_sampler(self, server: ChildProcess) -> ResourceSampler:
        sampler = ResourceSampler(server.pid)
        self.callback(sampler.stop)
        return sampler

    def wait_until(
        self, condition: Callable[[], object], description: str, poll_seconds: float = POLL_SECONDS
    ) -> None:
        """Raises BenchmarkError on timeout, or as soon as any child process fails."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            for child in self._children:
                child.has_exited()
            if time.monotonic() > deadline:
                raise BenchmarkError(
                    f"timeout after {TIMEOUT_SECONDS} s waiting for {description};"
                    f" logs are in {self.directory}"
                )
            time.sleep(poll_seconds)

    def wait_for_exit(self, *children: ChildProcess) -> None:
        self.wait_until(lambda: all(child.has_exited() for child in children), "process exit")

    def wait_for_output(
        self, text: str, *children: ChildProcess, poll_seconds: float = POLL_SECONDS
    ) -> None:
        self.wait_until(
            lambda: all(text in child.output for child in children), repr(text), poll_seconds
        )

    def wait_for_port(self) -> None:
        listening = re.compile(rf":{PORT:04X} 0+:0000 0A")
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
        self.wait_until(
            lambda: any(listening.search(path.read_text()) for path in tables if path.exists()),
            f"a listener on port {PORT}",
        )


def _kill_process_tree(popen: "subprocess.Popen[bytes]") -> None:
    if popen.poll() is not None:
        return
    # NVIDIA FLARE's job processes leave their parent's process group.
    descendants = psutil.Process(popen.pid).children(recursive=True)
    os.killpg(popen.pid, signal.SIGKILL)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    popen.wait()


def parse_round_timestamps(workload: Workload, *children: ChildProcess) -> list[float]:
    """Returns the latest timestamp that any child printed for each round after the warm-up."""
    timestamps: dict[int, float] = {}
    for child in children:
        for number, seconds in re.findall(r"round (\d+) at ([\d.]+)", child.output):
            timestamps[int(number)] = max(float(seconds), timestamps.get(int(number), 0))
    if len(timestamps) != workload.round_count:
        raise BenchmarkError(f"{len(timestamps)} rounds ran, expected {workload.round_count}")
    return sorted(timestamps.values())[max(workload.round_count // 4 - 1, 0) :]


def compute_measurement(timestamps: list[float], sampler: ResourceSampler) -> Measurement:
    """Stops sampler. Each interval between timestamps is one round plus the gap to the next."""
    sampler.stop()
    round_seconds = np.diff(timestamps)
    return Measurement(
        seconds=float(np.median(round_seconds)),
        cpu_seconds=sampler.get_usage(timestamps[0], timestamps[-1])[0] / len(round_seconds),
        peak_bytes=sampler.samples[-1][2],
        growth_bytes=sampler.get_usage(timestamps[len(timestamps) // 2], timestamps[-1])[1],
        round_seconds=round_seconds.round(6).tolist(),
    )
