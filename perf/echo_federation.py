"""A federation whose sites return each model unchanged, so that it works with any checkpoint."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal

import safetensors.numpy

from perf.harness import BUILD, FEDMQ, PORT, ChildProcess, Trial
from perf.workload import BenchmarkError

Topology = Literal["direct", "tunnel", "tiers"]

SITES = ["a", "b", "c", "d"]
# The command line of a site, by interface. The job's name replaces "JOB".
SITE_COMMANDS: dict[str, list[object]] = {
    "C": [BUILD / "perf_echo", "JOB"],
    "Python": [sys.executable, "-m", "perf.programs.echo", "JOB"],
    "command": [
        *(FEDMQ, "worker", "--job", "JOB", "--"),
        *("sh", "-c", 'ln "$FEDMQ_MODEL" "$FEDMQ_RESULT"'),
    ],
}


class EchoFederation:
    def __init__(self, trial: Trial, topology: Topology = "direct") -> None:
        """Starts the root broker and, for "tiers", two leaves with two sites each."""
        self.trial = trial
        self._state_directory_by_site = dict.fromkeys(SITES, "root")
        address = f"http://127.0.0.1:{PORT + 3}" if topology == "tunnel" else f"127.0.0.1:{PORT}"
        clients = ("--leaves", "x,y") if topology == "tiers" else ("--sites", ",".join(SITES))
        self.time_command(FEDMQ, "init", "root", *clients, "--address", address)
        self.broker = self.start_broker()
        if topology == "tiers":
            self._start_leaf("x", SITES[:2], PORT + 10)
            self._start_leaf("y", SITES[2:], PORT + 20)

    def _start_leaf(self, name: str, sites: list[str], port: int) -> None:
        options = "--sites", ",".join(sites), "--address", f"127.0.0.1:{port}"
        self.time_command(FEDMQ, "init", name, *options)
        with (self.trial.directory / name / "broker.yaml").open("a") as broker_file:
            broker_file.write(f"upstream: {self.trial.directory}/root/sites/{name}.kit\n")
        self.start_broker(name)
        self._state_directory_by_site |= dict.fromkeys(sites, name)

    def time_command(self, *arguments: object) -> float:
        """Runs the command, and returns its duration in seconds."""
        start_time = time.monotonic()
        result = subprocess.run(
            list(map(str, arguments)),
            cwd=self.trial.directory,
            env=self.trial.env,
            capture_output=True,
            check=False,
        )
        if result.returncode:
            raise BenchmarkError(
                f"{arguments} exited with code {result.returncode}: {result.stderr.decode()}"
            )
        return time.monotonic() - start_time

    def time_admin_command(self, *arguments: object) -> float:
        return self.time_command(FEDMQ, *arguments, "--kit", "root/admin.kit")

    def start_broker(self, state_directory: str = "root") -> ChildProcess:
        return self.trial.start_process(state_directory, FEDMQ, "broker", state_directory)

    def start_sites(self, interface: str, job_name: str) -> list[ChildProcess]:
        command = [job_name if word == "JOB" else word for word in SITE_COMMANDS[interface]]
        return [
            self.trial.start_process(
                site, "env", f"FEDMQ_KIT={directory}/sites/{site}.kit", *command
            )
            for site, directory in self._state_directory_by_site.items()
        ]

    def submit_job(self, model_path: Path, name: str = "job", **settings: Any) -> float:
        """Returns the duration of `fedmq submit` in seconds."""
        job = {"name": name, "model": str(model_path), "min_sites": len(SITES), **settings}
        (self.trial.directory / "job.yaml").write_text(json.dumps(job))
        return self.time_admin_command("submit", "job.yaml")

    def run_job(self, model_path: Path, interface: str, name: str, **settings: Any) -> list[float]:
        """Verifies that the final model is bit-identical, and returns each round's seconds."""
        sites = self.start_sites(interface, name)
        self.submit_job(model_path, name, **settings)
        self.trial.wait_for_exit(*sites)
        job_directory = self.trial.directory / "root/jobs" / name
        expected = safetensors.numpy.load_file(model_path)
        actual = safetensors.numpy.load_file(job_directory / "model.safetensors")
        for key, values in expected.items():
            if actual[key].tobytes() != values.tobytes():
                raise BenchmarkError(f"tensor {key} of job {name} differs from {model_path}")
        history = (job_directory / "history.jsonl").read_text().splitlines()
        return [json.loads(line)["seconds"] for line in history]
