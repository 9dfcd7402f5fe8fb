"""A state directory created by `fedmq init`, and the operations on it."""

import json
import socket

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import safetensors.numpy

from .paths import FEDMQ
from .processes import wait_until

JOB = "job"


class Federation:
    """By default, a job is named "job" and starts from "initial.safetensors"."""

    def __init__(self, processes, directory, sites, port, *, leaves=(), host="127.0.0.1"):
        self._processes = processes
        self.directory = directory
        self.sites = list(sites)
        self.port = port
        self.address = f"{host}:{port}"
        self.admin_kit = directory / "admin.kit"
        names = "--sites", ",".join(sites), "--leaves", ",".join(leaves)
        processes.run(FEDMQ, "init", directory, *names, "--address", self.address)

    def get_kit_path(self, site):
        return self.directory / "sites" / f"{site}.kit"

    def configure(self, **settings):
        """Adds settings to broker.yaml."""
        with (self.directory / "broker.yaml").open("a") as file:
            file.write(_format_yaml(settings))

    def write_model(self, arrays, name="initial.safetensors"):
        safetensors.numpy.save_file(arrays, self.directory / name)
        return self.directory / name

    def write_job(self, **settings):
        """Writes a job file: by default one fedavg round for all sites. None omits a key."""
        job = {
            "name": JOB,
            "workflow": "fedavg",
            "model": "initial.safetensors",
            "rounds": 1,
            "min_sites": len(self.sites),
            **settings,
        }
        path = self.directory / f"{job['name']}.yaml"
        path.write_text(_format_yaml(job))
        return path

    def start_broker(self, job=None, *, exit_when_done=False, **options):
        """Returns once the broker listens or has exited. `job` is the path of a job file."""
        arguments = ["--job", job] if job else []
        arguments += ["--exit-when-done"] if exit_when_done else []
        broker = self._processes.start(FEDMQ, "broker", self.directory, *arguments, **options)
        wait_until(lambda: self.is_listening() or not broker.is_running, "the broker's port")
        return broker

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start_site(self, site, program, *arguments, env=None, **options):
        """Runs Python source text, or the program at a Path, with the site's kit in FEDMQ_KIT."""
        processes = self._processes
        start = processes.start_python if isinstance(program, str) else processes.start
        env = {"FEDMQ_KIT": self.get_kit_path(site), **(env or {})}
        return start(program, *arguments, env=env, **options)

    def run_admin(self, *arguments, **options):
        """Runs the command to completion with the admin kit, as in run_admin("abort", "job")."""
        return self._processes.run(FEDMQ, *arguments, "--kit", self.admin_kit, **options)

    def get_status(self, *job):
        return json.loads(self.run_admin("status", *job, "--json").stdout)

    def load_model(self, job=JOB, name="model"):
        return safetensors.numpy.load_file(self.directory / "jobs" / job / f"{name}.safetensors")

    def read_history(self, job=JOB):
        """Returns the complete records in the job's history file."""
        path = self.directory / "jobs" / job / "history.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]


def _format_yaml(settings):
    defined = {key: value for key, value in settings.items() if value is not None}
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in defined.items())
