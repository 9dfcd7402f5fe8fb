"""NVIDIA FLARE in its fastest configuration: provisioned, TLS over TCP, short poll intervals."""

import json
import shutil
import sys
from pathlib import Path

from perf.harness import (
    PORT,
    ROOT,
    TUNED_MALLOC,
    Measurement,
    Trial,
    compute_measurement,
    parse_round_timestamps,
)
from perf.workload import Workload, get_site_name

ADMIN_NAME = "admin@example.com"
SUBMIT_SCRIPT = """
import sys
from nvflare.fuel.flare_api.flare_api import new_secure_session
session = new_secure_session(sys.argv[1], sys.argv[2], timeout=60)
session.submit_job(sys.argv[3])
session.close()
"""


def _write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _provision_kits(trial: Trial, sites: list[str]) -> Path:
    """Returns the directory of the participants' startup kits."""
    participants: list[dict[str, object]] = [
        {"name": "localhost", "type": "server", "fed_learn_port": PORT},
        {"name": ADMIN_NAME, "type": "admin", "role": "project_admin"},
    ]
    participants += [{"name": site, "type": "client"} for site in sites]
    builders = {
        "workspace.WorkspaceBuilder": {"template_file": "master_template.yml"},
        "static_file.StaticFileBuilder": {"config_folder": "config", "scheme": "tcp"},
        "cert.CertBuilder": {},
        "signature.SignatureBuilder": {},
    }
    project = {
        "api_version": 3,
        "name": "bench",
        "description": "benchmark",
        "participants": [{**participant, "org": "bench"} for participant in participants],
        "builders": [
            {"path": f"nvflare.lighter.impl.{path}", "args": args}
            for path, args in builders.items()
        ],
    }
    _write_json(trial.directory / "project.yml", project)
    trial.run_process(
        "provision", sys.executable, "-m", "nvflare.cli", "provision", "-p", "project.yml"
    )
    return trial.directory / "workspace" / "bench" / "prod_00"


def _write_job(job_directory: Path, workload: Workload) -> None:
    arguments = {"workload": json.loads(workload.to_json())}
    executor = {"path": "flare_app.Site", "args": arguments}
    files = {
        "meta.json": {
            "name": "bench",
            "min_clients": workload.site_count,
            "deploy_map": {"app": ["@ALL"]},
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": 0.05},
            "workflows": [{"id": "fedavg", "path": "flare_app.Controller", "args": arguments}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "default_task_fetch_interval": 0.05,
            "executors": [{"tasks": ["*"], "executor": executor}],
        },
    }
    for name, content in files.items():
        _write_json(job_directory / name, content)
    (job_directory / "app/custom").mkdir()
    shutil.copy(ROOT / "perf/programs/flare_app.py", job_directory / "app/custom")


def _prepare_node_command(kind: str, kit: Path) -> list[object]:
    """Returns the command that the kit's start.sh runs, without its restart loop."""
    (kit / "transfer").mkdir(exist_ok=True)
    module = f"nvflare.private.fed.app.{kind}.{kind}_train"
    settings = ["secure_train=true", f"uid={kit.name}", "org=bench", "config_folder=config"]
    options = ["-m", kit, "-s", f"fed_{kind}.json", "--set", *settings]
    return [sys.executable, "-u", "-m", module, *options]


def run_workload(trial: Trial, workload: Workload) -> Measurement:
    workload = workload.divide_rounds(20)
    trial.env |= TUNED_MALLOC | {"HOME": str(trial.directory), "TMPDIR": str(trial.directory)}
    sites = [get_site_name(index) for index in range(workload.site_count)]
    kit_directory = _provision_kits(trial, sites)
    _write_job(trial.directory / "job", workload)

    server = trial.start_process(
        "server", *_prepare_node_command("server", kit_directory / "localhost")
    )
    sampler = trial.start_sampler(server)
    trial.wait_for_output("Server started", server)
    clients = [
        trial.start_process(site, *_prepare_node_command("client", kit_directory / site))
        for site in sites
    ]
    trial.wait_for_output("Successfully registered", *clients)
    trial.run_process(
        "submit",
        sys.executable,
        "-c",
        SUBMIT_SCRIPT,
        ADMIN_NAME,
        kit_directory / ADMIN_NAME,
        trial.directory / "job",
    )
    trial.wait_for_output("Start FedAvg", server)
    sampler.add_descendants()
    trial.wait_for_output("final model verified", server)
    return compute_measurement(parse_round_timestamps(workload, server), sampler)
