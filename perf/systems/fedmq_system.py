"""fedmq with its default settings, except where a FedmqSystem or a Workload overrides them."""

import dataclasses
import json
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from perf import links
from perf.harness import (
    BUILD,
    PORT,
    ChildProcess,
    Measurement,
    Trial,
    compute_measurement,
    parse_round_timestamps,
)
from perf.workload import RULES, Workload, generate_tensors, get_site_name, verify_model

JOB_NAME = "bench"
STATE_DIRECTORY = Path("federation")
ADMIN_KIT = STATE_DIRECTORY / "admin.kit"

# Up to MAX_SITE_PROCESSES sites run one per process. More sites share SHARED_PROCESS_COUNT.
MAX_SITE_PROCESSES = 100
SHARED_PROCESS_COUNT = 10


@dataclasses.dataclass(frozen=True)
class FedmqSystem:
    build_directory: Path = BUILD
    has_checkpoints: bool = False
    has_http: bool = True
    uses_one_port: bool = False
    uses_tunnel: bool = False
    uses_python: bool = False  # for the sites and the controller
    before_rounds: Callable[[Trial, ChildProcess], None] | None = None  # receives the broker

    @property
    def _fedmq(self) -> Path:
        return self.build_directory / "fedmq"

    def run_workload(self, trial: Trial, workload: Workload) -> Measurement:
        self._create_federation(trial, workload)
        broker = trial.start_process("broker", self._fedmq, "broker", STATE_DIRECTORY)
        sampler = trial.start_sampler(broker)
        trial.wait_for_port()
        sites = self._start_sites(trial, workload)
        trial.wait_for_output("connected", *sites)
        idle_start = time.monotonic()
        time.sleep(workload.idle_seconds)
        poller = self._start_poller(trial, workload)
        if self.before_rounds:
            self.before_rounds(trial, broker)
        trial.wait_for_exit(self._start_job(trial, workload), *sites)

        timestamps = parse_round_timestamps(workload, *sites)
        result = compute_measurement(timestamps, sampler)
        if workload.link:
            result.uploaded_bytes = links.get_uploaded_bytes()
        if workload.idle_seconds:
            idle_cpu_seconds, _ = sampler.get_usage(idle_start, idle_start + workload.idle_seconds)
            result.idle_cores = idle_cpu_seconds / workload.idle_seconds
        if poller:
            result.request_p99_seconds = _compute_p99_latency(
                poller.output, timestamps[0], timestamps[-1]
            )

        # On SIGTERM the broker saves the latest model, even with checkpoints disabled.
        broker.popen.terminate()
        trial.wait_for_exit(broker)
        model_path = trial.directory / STATE_DIRECTORY / "jobs" / JOB_NAME / "model.safetensors"
        verify_model(safetensors.numpy.load_file(model_path), workload)
        return result

    def _create_federation(self, trial: Trial, workload: Workload) -> None:
        names = ",".join(get_site_name(index) for index in range(workload.site_count))
        host = links.get_server_host(workload)
        address = f"http://{host}:{PORT + 3}" if self.uses_tunnel else f"{host}:{PORT}"
        options = ["--sites", names, "--address", address]
        trial.run_process("init", self._fedmq, "init", STATE_DIRECTORY, *options)
        with (trial.directory / STATE_DIRECTORY / "broker.yaml").open("a") as broker_file:
            if workload.stage_budget_bytes:
                broker_file.write(f"stage_budget: {workload.stage_budget_bytes}\n")
            if self.uses_one_port:
                broker_file.write("one_port: true\n")
            if not self.has_http:
                broker_file.write("http: off\n")
        initial_model = dict(generate_tensors(workload, 0))
        safetensors.numpy.save_file(initial_model, trial.directory / "initial.safetensors")

    def _start_sites(self, trial: Trial, workload: Workload) -> list[ChildProcess]:
        site_count = workload.site_count
        kits = [STATE_DIRECTORY / "sites" / f"{get_site_name(i)}.kit" for i in range(site_count)]
        if self.uses_python:
            return [_start_python_node(trial, workload, kit, i) for i, kit in enumerate(kits)]
        group_size = 1 if site_count <= MAX_SITE_PROCESSES else site_count // SHARED_PROCESS_COUNT
        return [
            trial.start_process(
                get_site_name(first_index),
                *links.create_site_link(trial, workload.link, first_index),
                *(self.build_directory / "perf_sites", JOB_NAME, site_count, first_index),
                *kits[first_index : first_index + group_size],
            )
            for first_index in range(0, site_count, group_size)
        ]

    def _start_poller(self, trial: Trial, workload: Workload) -> ChildProcess | None:
        if workload.polls_status:
            return trial.start_process("poller", self.build_directory / "perf_status", ADMIN_KIT)
        if workload.polls_http:
            token_path = STATE_DIRECTORY / "http.token"
            return trial.start_module("poller", "http_poller", PORT + 2, token_path)
        return None

    def _start_job(self, trial: Trial, workload: Workload) -> ChildProcess:
        if self.uses_python:
            return _start_python_node(trial, workload, ADMIN_KIT)
        job = {
            "name": JOB_NAME,
            "workflow": "fedavg",
            "model": "initial.safetensors",
            "rounds": workload.round_count,
            "min_sites": workload.site_count,
            **({} if self.has_checkpoints else {"checkpoint_every": 0}),
            **RULES[workload.rule].job_settings,
        }
        (trial.directory / "job.yaml").write_text(json.dumps(job))
        return trial.start_process("submit", self._fedmq, "submit", "job.yaml", "--kit", ADMIN_KIT)


def _start_python_node(
    trial: Trial, workload: Workload, kit: Path, *site_index: int
) -> ChildProcess:
    """Starts a site or, without site_index, the controller."""
    arguments = [workload.to_json(), kit, JOB_NAME, *site_index]
    return trial.start_module(kit.stem, "python_node", *arguments)


def _compute_p99_latency(poller_output: str, start_time: float, end_time: float) -> float:
    requests = re.findall(r" at (\S+) took (\S+)\n", poller_output)
    timestamps, latencies = np.array(requests, float).T
    return float(
        np.percentile(latencies[(start_time <= timestamps) & (timestamps <= end_time)], 99)
    )
